from ckpteval.control.connect import connect

pipeline = connect(workflow, config)
store = pipeline.store


include: "common.smk"


wildcard_constraints:
    job=r"[0-9a-f-]+",
    step=r"\d+",


rule evaluate:
    """Evaluate a job's checkpoints in one warm process.

    The results are not declared, so that Snakemake cannot delete them when a job fails.
    """
    output:
        store.receipt_file("{job}"),
    log:
        store.log_file("{job}"),
    priority: pipeline.priority
    conda:
        pipeline.conda_environment
    threads: pipeline.threads
    resources:
        **pipeline.resources(),
    params:
        worker=pipeline.worker,
        checkpoints=pipeline.describe,
    message:
        "Evaluating {params.checkpoints}"
    shell:
        "{params.worker:q} {resources.runtime} &>> {log:q}"


rule rescore:
    """Score stored outputs again, or read what the trainer logged. Neither needs a GPU."""
    output:
        store.receipt_file("{job}", needs_weights=False),
    log:
        store.log_file("{job}"),
    localrule: True
    conda:
        pipeline.conda_environment
    params:
        worker=pipeline.worker,
        checkpoints=pipeline.describe,
    message:
        "Scoring {params.checkpoints}, without the weights"
    shell:
        "{params.worker:q} &>> {log:q}"


rule complete:
    """Complete one checkpoint's eval-results directory from the results that jobs left in it."""
    input:
        pipeline.receipts,
    output:
        "{folder}/eval-results-{step}/metrics.json",
    log:
        "{folder}/eval-results-{step}/problems.log",
    localrule: True
    message:
        "Completing {output}"
    run:
        pipeline.complete(wildcards)


rule tables:
    """Write the tables before the end of the run, for a rule that has one as its input."""
    input:
        pipeline.tables,
    output:
        store.table_file("metrics"),
        store.table_file("summary"),
    log:
        store.log_file("tables"),
    localrule: True
    message:
        "Writing the tables"
    run:
        pipeline.write_tables()
