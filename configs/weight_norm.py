"""An evaluation of one's own: the length of all the weights, taken as one vector."""


def evaluate(ctx):
    squares = sum(tensor.double().square().sum() for tensor in ctx.state_dict.values())
    return {"norm": squares.sqrt()}
