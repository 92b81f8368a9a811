"""The `jianmu` command. The library never imports this package."""


def main() -> None:
    """Run the command line."""
    from jianmu_core.cli.app import run_app

    run_app()
