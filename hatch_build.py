from hatchling.builders.hooks.plugin.interface import BuildHookInterface
class PagerBuild(BuildHookInterface): pass
