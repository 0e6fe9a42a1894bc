# Written by `python -m hil.schemes.digital.curve_fit --blocks 400`.
# Each key is bits per symbol x symbols per block. At x dB above median_db, the block error rate is
# Phi(-x / spread_db), plus an error floor of floor * 10^-x.
2x15360: {median_db: -6.485, spread_db: 0.12, floor: 0.0}
2x12288: {median_db: -5.389, spread_db: 0.143, floor: 0.0}
2x9600: {median_db: -4.496, spread_db: 0.131, floor: 0.0}
2x7680: {median_db: -3.31, spread_db: 0.122, floor: 0.0}
2x6144: {median_db: -2.153, spread_db: 0.124, floor: 0.0}
2x4800: {median_db: -0.779, spread_db: 0.143, floor: 0.0}
2x3840: {median_db: 0.61, spread_db: 0.118, floor: 0.0}
2x3200: {median_db: 1.882, spread_db: 0.131, floor: 0.0}
2x2752: {median_db: 3.062, spread_db: 0.143, floor: 0.0}
4x2304: {median_db: 4.458, spread_db: 0.135, floor: 0.0}
4x1920: {median_db: 5.757, spread_db: 0.142, floor: 0.0}
4x1648: {median_db: 7.083, spread_db: 0.148, floor: 0.0}
4x1440: {median_db: 8.403, spread_db: 0.166, floor: 0.0}
4x1280: {median_db: 9.767, spread_db: 0.169, floor: 0.0146}
4x1152: {median_db: 11.273, spread_db: 0.18, floor: 0.0}
6x1024: {median_db: 12.458, spread_db: 0.153, floor: 0.0049}
6x920: {median_db: 13.779, spread_db: 0.178, floor: 0.0}
6x840: {median_db: 15.177, spread_db: 0.182, floor: 0.0049}
6x768: {median_db: 16.725, spread_db: 0.196, floor: 0.0}
8x704: {median_db: 18.245, spread_db: 0.167, floor: 0.0049}
8x640: {median_db: 19.845, spread_db: 0.159, floor: 0.0146}
8x576: {median_db: 21.978, spread_db: 0.228, floor: 0.0}
