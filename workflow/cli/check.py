from pathlib import Path

import click

from workflow.cli import config_argument, echo_json, json_option


@click.command()
@config_argument
@click.option("--repair", is_flag=True, help="Restore the pointer, and have the next run rebuild what is damaged.")
@json_option
def command(config_path: Path, repair: bool, as_json: bool) -> None:
    """Check the publish store against its manifests.

    It reads every artifact. The exit status is 1 if anything is damaged, or with --repair still is.
    """
    from collections import Counter
    from dataclasses import asdict

    from workflow.report.terminal import print_line
    from workflow.spec.config import load_config
    from workflow.zoo import Zoo
    from workflow.zoo.check import check

    zoo = Zoo.at(load_config(config_path).published)
    findings = check(zoo, repair)
    tally = Counter(finding.state for finding in findings)
    if as_json:
        echo_json({"findings": [asdict(finding) for finding in findings]})
    else:
        for finding in findings:
            print_line(f"{finding.state}: {finding.key}: {finding.problem}; {finding.remedy}")
        counts = ", ".join(f"{count:,} {state}" for state, count in sorted(tally.items()))
        summary = counts or ("Nothing is damaged" if zoo.manifest_ids() else "Nothing is published")
        print_line(f"{summary} in {zoo.store.url}.", "bold")
    click.get_current_context().exit(int(bool(tally["damaged"])))
