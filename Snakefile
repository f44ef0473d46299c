# Evaluates every checkpoint that the config names. The default config is configs/config.yaml.
include: "workflow/Snakefile"


# An included file cannot set the default target, and a module must not.
if workflow.modifier.is_main_snakefile():
    workflow.default_target = "all"
