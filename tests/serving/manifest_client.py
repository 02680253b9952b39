"""Run by manifest-ml's own Python, with a server's URL. It prints what the client returned."""

import json
import sys

from manifest import Manifest

url, prompts = sys.argv[1], sys.argv[2:]
text = Manifest(client_name="huggingface", client_connection=url)
vectors = Manifest(client_name="huggingfaceembedding", client_connection=url)
found = {
    "one": text.run(prompts[0], do_sample=False),
    "many": text.run(prompts, top_k=1, max_tokens=4),
    "samples": text.run(prompts[0], n=3),
    "scores": text.score_prompt(prompts)["response"]["choices"],
    "vectors": [each.tolist() for each in vectors.run(prompts)],
}
print(json.dumps(found))
