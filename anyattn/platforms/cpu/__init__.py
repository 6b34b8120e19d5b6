"""The CPU, which serves CPU tensors whichever platform is chosen."""

from anyattn.platforms.base import Platform


class Cpu(Platform):
    name = device_type = "cpu"
    backend_names = ("triton", "cpu", "natten", "flex", "reference")

    def absent(self) -> None:
        return None


platform = Cpu()
