from pathlib import Path

import click


@click.command()
@click.argument("config", type=click.Path(dir_okay=False, path_type=Path), default="zoofuse.yaml")
@click.option("--schema", "only_schema", is_flag=True, help="Print the config's JSON Schema, and write nothing.")
def command(config: Path, only_schema: bool) -> None:
    """Write a commented config to start from.

    CONFIG defaults to zoofuse.yaml. A JSON Schema goes beside it, so that editors can complete and check it.
    """
    import json
    import shlex
    from importlib.resources import files

    from workflow.paths import exists
    from workflow.spec.config import Config
    from workflow.spec.errors import ConfigError

    schema = json.dumps(Config.model_json_schema(), indent=2)
    if only_schema:
        click.echo(schema)
        return
    if exists(config, follow_symlinks=False):
        raise ConfigError(f"{config} already exists; name another file")
    try:
        config.parent.mkdir(parents=True, exist_ok=True)
        config.with_name("zoofuse.schema.json").write_text(schema + "\n")
        config.write_bytes((files("workflow.spec") / "config_template.yaml").read_bytes())
    except OSError as error:
        raise ConfigError(f"cannot write {config}: {error.strerror}") from None
    click.echo(f"Wrote {config}. Edit it, or try it as it is: zoofuse run {shlex.quote(str(config))}", err=True)
