"""How rows reach the maths: checks, blocks and minibatches."""
