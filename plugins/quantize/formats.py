"""The formats that a matrix can be rounded to. Both have blocks of 64, with an fp32 scale each."""

from lightron_core.api.parallel import Codec

# Quantiles of a normal distribution, with an exact zero (Dettmers et al., QLoRA, appendix E).
NF4 = Codec(
    "nf4",
    (
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
        *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
        *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
        *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ),
)
INT8 = Codec("int8", tuple(level / 127 for level in range(-127, 128)))
FORMATS = {codec.name: codec for codec in (NF4, INT8)}
