"""The report: one page that needs no other file and makes no request."""

import secrets
from collections import Counter, defaultdict
from statistics import geometric_mean

from jinja2 import Environment, PackageLoader, StrictUndefined

from workflow.records.manifest import Manifest, Slot
from workflow.report import charts, text
from workflow.report.standing import changes, gain, standings
from workflow.report.story import in_brief, operators, precision, story
from workflow.report.timeline import Event


def render(manifest: Manifest, previous: Manifest | None, timelines: dict[Slot, list[Event]]) -> str:
    everything = standings(manifest)
    published = [(one, gain(one.verdict)) for one in everything if one.verdict]
    published.sort(key=lambda row: -row[1].speedup)
    speedups = defaultdict(list)
    for one, measured in published:
        speedups[one.target].append(measured.speedup)

    environment = Environment(
        loader=PackageLoader("workflow.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: text.printable(value) if type(value) is str else value,
    )
    return environment.get_template("page.html").render(
        manifest=manifest,
        previous=previous,
        tally=Counter(one.status for one in everything),
        means={target: geometric_mean(values) for target, values in sorted(speedups.items())},
        failures=[one for one in everything if one.failure],
        changes=changes(previous, manifest) if previous else [],
        published=published,
        axis=charts.Axis.around(end for _, measured in published for end in measured),
        timelines=timelines,
        charts=charts,
        nonce=secrets.token_hex(16),
        precision=precision,
        in_brief=in_brief,
        story=story,
        operators=operators,
        text=text,
    )
