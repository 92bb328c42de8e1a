"""The llama-server command that has a plan's settings."""

from tightfit.engine.catalogue import choose_driver
from tightfit.engine.flags import Dialect, Flag, server_flags
from tightfit.engine.llama_server import LlamaServerDriver
from tightfit.model.model import Model
from tightfit.plan.plan import Plan
from tightfit.runtime.survey import Setup


def plain_command(model: Model, plan: Plan, setup: Setup, here: bool) -> tuple[str, list[Flag]]:
    """In the spelling of the llama-server that the plan is for; else in the current one."""
    driver = choose_driver(setup.engine, setup.rpc)[0] if here or setup.engine else None
    if isinstance(driver, LlamaServerDriver):
        return str(driver.path), server_flags(model, plan, driver.dialect, setup.rpc)
    return "llama-server", server_flags(model, plan, Dialect())
