"""Finds the sentence that answers a question, with a pretrained MiniLM and `torch_glow.lower`."""

import torch
import transformers

import torch_glow

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
QUESTION = "How can I make my neural network run faster?"
SENTENCES = [
    "The ferry leaves the harbour at nine, unless the fog is too thick.",
    "A compiler speeds up a deep learning model by fusing its operators.",
    "Knead the dough for ten minutes.",
]


def embed(model, tokens):
    """The mean of each sentence's token states, scaled to length 1."""
    states = model(**tokens).last_hidden_state
    return torch.nn.functional.normalize((states * tokens["attention_mask"][..., None]).sum(1))


@torch.no_grad()
def main():
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModel.from_pretrained(MODEL).eval()
    sentences = dict(tokenizer(SENTENCES, padding=True, return_tensors="pt"))
    question = dict(tokenizer([QUESTION], return_tensors="pt"))

    fast = torch_glow.lower(model, question, backend="CPU")
    vectors = embed(fast, sentences)  # Another batch size and length than the example's.
    scores = vectors @ embed(fast, question)[0]

    print(QUESTION)
    for score, sentence in sorted(zip(scores.tolist(), SENTENCES, strict=True), reverse=True):
        print(f"{score:6.2f}  {sentence}")
    expected = embed(model, sentences)
    print(f"fusion groups: {len(torch_glow.explain(fast, **sentences).groups)}")
    print(f"distance from eager: {(vectors - expected).norm() / expected.norm():.1e}")


if __name__ == "__main__":
    main()
