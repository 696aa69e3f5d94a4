import json

import click

from nvfp4kit_cli import display, options


@click.command()
@click.argument("name", required=False, shell_complete=options.complete_recipe)
@options.as_json
def recipes(name: str | None, as_json: bool) -> None:
    """List the built-in recipes, or print NAME to copy and change."""
    from nvfp4kit.recipe.files import built_in

    texts = built_in(evaluations=False) | built_in(evaluations=True)
    if name is not None:
        if name.lower() not in texts:
            raise click.ClickException(f"{name} is not one of {', '.join(texts)}")
        name = name.lower()
        texts = {name: texts[name]}
    if as_json:
        click.echo(json.dumps(texts, indent=2))
    elif name is not None:
        click.echo(texts[name], nl=False)
    else:
        rows = [(key, text.partition("\n")[0].lstrip("# ")) for key, text in texts.items()]
        display.table([("Name", "What it is"), *rows], left=2)
