"""`orthostream demo`: a scratch server, fed by simulations whose true effects are known."""
