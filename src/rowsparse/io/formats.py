"""Recognizes files that users mistake for ours, so that an error can say what they are."""

from io import BufferedReader

_ZIP = b"PK\x03\x04"
# Before it wrote zip archives, `torch.save` first pickled this number, in binary or as text.
_TORCH_NUMBER = 0x1950A86A20F9469CFC6C
_TORCH_STARTS = _TORCH_NUMBER.to_bytes(10, "little"), b"L%dL" % _TORCH_NUMBER
_FROM_TORCH = "it is a file of torch.save; open it with torch.load"


def refuse_other_formats(file: BufferedReader) -> None:
    """Raise `ValueError` if a file, which is at its start, is an archive or one of PyTorch's."""
    start = file.read(1024)
    file.seek(0)
    if start[4:9] == b"\0\0\0\0{":  # It is a safetensors file, whatever its header's length spells.
        return
    if start.startswith(_ZIP):
        first_name = start[30:][: int.from_bytes(start[26:28], "little")]
        if first_name.endswith(b".npy"):
            raise ValueError("it is an npz archive, as MXNet 2 writes; open it with numpy.load")
        if first_name.endswith(b"/data.pkl"):
            raise ValueError(_FROM_TORCH)
        raise ValueError("it is a zip archive, which may be for numpy.load or torch.load")
    if any(x in start[:32] for x in _TORCH_STARTS):
        raise ValueError(_FROM_TORCH)
