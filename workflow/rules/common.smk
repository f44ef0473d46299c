def attachments(wildcards):
    """What `snakemake --report` embeds."""
    return [report(file, category="Results") for file in pipeline.attachments()]
