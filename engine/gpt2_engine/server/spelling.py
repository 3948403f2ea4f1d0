"""A distinct string for every token, to key log-probabilities by."""

from tokenizers import Tokenizer, decoders


def _bytes_by_letter() -> dict[int, int]:
    """Byte-level BPE writes a visible Latin-1 byte as itself, and the others as U+0100 onwards."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    hidden = [byte for byte in range(256) if byte not in visible]
    return dict(enumerate(hidden, 0x100))


class Spelling:
    """A token's text; `bytes:\\xe2\\x80` if that is not UTF-8; `token_id:7` if it has none or a twin."""

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self.tokenizer = tokenizer
        self._letters = _bytes_by_letter() if isinstance(tokenizer.decoder, decoders.ByteLevel) else None
        added = tokenizer.get_added_tokens_decoder()
        pieces = [tokenizer.id_to_token(token) or "" for token in range(size)]
        self.longest = max(map(len, pieces))  # the most characters that a token stands for
        names: dict[str, None] = {}
        for token, piece in enumerate(pieces):
            name = piece if token in added else self._spell(piece)
            names[name if name and name not in names else f"token_id:{token}"] = None
        self.names = list(names)

    def name(self, token: int | None) -> str | None:
        """For a special id, which a model may lack or have outside its table."""
        return self.names[token] if token is not None and 0 <= token < len(self.names) else None

    def _spell(self, piece: str) -> str:
        if self._letters is None:
            return piece.replace("\u2581", " ")  # SentencePiece's space
        data = piece.translate(self._letters).encode("latin-1", "replace")
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
