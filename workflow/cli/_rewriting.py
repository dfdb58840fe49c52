"""The options of the commands that need the rewriter, which a serving host does not have."""

from typing import get_args

import click

from fusions.backends import BACKENDS
from fusions.recipe import DEFAULT_PROVIDER, Padding
from workflow.cli import choice

provider_option = click.option("--provider", type=choice(BACKENDS), default=DEFAULT_PROVIDER, show_default=True)
padding_option = click.option(
    "--padding", type=choice(get_args(Padding)), default="any", help="right: callers pad on the right."
)
