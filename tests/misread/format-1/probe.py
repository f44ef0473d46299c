def weight(ctx):
    return {"w": ctx.state_dict["w"].item() * ctx.run_args.get("factor", 1)}


def files(ctx):
    return {"n": len(list(ctx.checkpoint.rglob("scaler.json")))}
