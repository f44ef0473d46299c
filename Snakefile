# Evaluates every checkpoint that the config names. The default config is configs/config.yaml.
from snakemake.utils import min_version

min_version("9.27")


include: "workflow/rules/evaluate.smk"


rule all:
    """Bring every selected checkpoint up to date. It always runs, so the tables always follow."""
    default_target: True
    input:
        pipeline.targets,
        attachments,
    log:
        store.log_file("all"),
    localrule: True
    message:
        "Writing the tables"
    run:
        pass
