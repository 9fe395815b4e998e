"""The options that several commands take."""

import click

window = click.option(
    "--window",
    type=click.IntRange(1, 10**9),
    metavar="N",
    help="The context window. Default: the model's, else 200000.",
)
store_url = click.option("--store", metavar="URL", help="A postgresql:// URL. Default: the folder.")
ttl = click.option(
    "--ttl",
    type=click.IntRange(1, 10**7),
    metavar="SECONDS",
    help="How long the prompt cache lasts. Default: the session's, else 300.",
)
