"""What zoofuse writes for others to read. These types are a format, and depend on nothing else in zoofuse.

A later release may add fields, and new words where a field holds one of several. So such fields are plain text here,
and a reader keeps what it does not know. A new field needs a default, which is what it means in older records.
"""

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="allow")
