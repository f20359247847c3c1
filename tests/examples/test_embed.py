"""The example on the real all-MiniLM-L6-v2, against what PyTorch computes."""

import json

import embed
import numpy as np

# From transformers 5.27.1 and torch 2.13.0, in float32 on a CPU.
SENTENCES = [
    "How do I reset my password?",
    "I forgot the code to log in.",
    "The café opens at nine.",
    "東京 is large.",
]
COSINE = [
    [1.0, 0.545094, 0.042913, -0.037327],
    [0.545094, 1.0, 0.098784, -0.007271],
    [0.042913, 0.098784, 1.0, 0.134094],
    [-0.037327, -0.007271, 0.134094, 1.0],
]


def test_matches_pytorch(capsys):
    embed.main([*SENTENCES, "--json"])
    result = json.loads(capsys.readouterr().out)
    assert np.shape(result["embeddings"]) == (4, 384)
    np.testing.assert_allclose(result["cosine"], COSINE, rtol=0, atol=1e-4)
