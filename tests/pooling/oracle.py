"""sentence-transformers saves the embedding models, and says what they and the cross-encoders must give."""

from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer

from tests.support.pooling_models import WIDTH, save_encoder


def save_embedder(folder, family="bert", mode="mean", dense=False, normalize=True, prompts=None, **overrides):
    transformer = Transformer(str(save_encoder(folder / "plain", family, **overrides)))
    modules = [transformer, pooling := Pooling(WIDTH, pooling_mode=mode)]
    modules += [Dense(pooling.get_embedding_dimension(), 24)] if dense else []
    modules += [Normalize()] if normalize else []
    SentenceTransformer(modules=modules, prompts=prompts, device="cpu").save(str(folder), create_model_card=False)
    return folder


def embedder(folder):
    return SentenceTransformer(str(folder), device="cpu")


def reranker(folder):
    return CrossEncoder(str(folder), device="cpu")
