"""The part of Caffe's protobuf schema that is read.

Text that has a field which is not here does not parse, which is how unsupported settings are
refused by name.
"""

from operator import itemgetter

from jaxconv.protos import caffe_messages

_OLD_TRANSFORM = "2 scale float=1, 3 mean_file string, 5 crop_size uint32, 6 mirror bool"
_LAYER_SETTINGS = {  # name: (type, number in `layer`, number in `layers`)
    "accuracy_param": ("Accuracy", 102, 27),
    "concat_param": ("Concat", 104, 9),
    "convolution_param": ("Convolution", 106, 10),
    "data_param": ("Data", 107, 11),
    "dropout_param": ("Dropout", 108, 12),
    "eltwise_param": ("Eltwise", 110, 24),
    "image_data_param": ("ImageData", 115, 15),
    "inner_product_param": ("InnerProduct", 117, 17),
    "lrn_param": ("LRN", 118, 18),
    "pooling_param": ("Pooling", 121, 19),
    "power_param": ("Power", 122, 21),
    "relu_param": ("ReLU", 123, 30),
    "softmax_param": ("Softmax", 125, 39),
    "transform_param": ("Transform", 100, 36),
}
_MESSAGES = {
    "Net": """1 name string, 2 layers OldLayer*, 3 input string*, 4 input_dim int32*,
        5 force_backward bool, 6 state State, 8 input_shape Shape*, 100 layer Layer*""",
    "Layer": """1 name string, 2 type string, 3 bottom string*, 4 top string*, 5 loss_weight float*,
        6 param ParamSpec*, 7 blobs Blob*, 8 include Rule*, 9 exclude Rule*, 10 phase Phase,
        135 flatten_param Flatten, 139 batch_norm_param BatchNorm,
        142 scale_param Scale, 143 input_param Input, """
    + ", ".join(f"{new} {name} {kind}" for name, (kind, new, _) in _LAYER_SETTINGS.items()),
    "OldLayer": """2 bottom string*, 3 top string*, 4 name string, 5 type OldType, 6 blobs Blob*,
        7 blobs_lr float*, 8 weight_decay float*, 32 include Rule*, 33 exclude Rule*,
        35 loss_weight float*, """
    + ", ".join(f"{old} {name} {kind}" for name, (kind, _, old) in _LAYER_SETTINGS.items()),
    # Packed floats are read as bytes, which NumPy takes without a loop over 100 million numbers.
    "Blob": """1 num int32, 2 channels int32, 3 height int32, 4 width int32, 5 data bytes*,
        7 shape Shape, 8 double_data bytes*""",
    "Shape": "1 dim int64*",
    "State": "1 phase Phase, 2 level int32, 3 stage string*",
    "Rule": """1 phase Phase, 2 min_level int32, 3 max_level int32, 4 stage string*,
        5 not_stage string*""",
    "ParamSpec": "1 name string, 3 lr_mult float=1, 4 decay_mult float=1",
    "Filler": """1 type string, 2 value float, 3 min float, 4 max float, 5 mean float, 6 std float,
        7 sparse int32, 8 variance_norm VarianceNorm""",
    "Accuracy": "1 top_k uint32",
    "BatchNorm": "1 use_global_stats bool, 2 moving_average_fraction float, 3 eps float=1e-05",
    "Concat": "1 concat_dim uint32=1, 2 axis int32=1",
    "Convolution": """1 num_output uint32, 2 bias_term bool=true, 3 pad uint32*,
        4 kernel_size uint32*, 5 group uint32=1, 6 stride uint32*, 7 weight_filler Filler,
        8 bias_filler Filler, 9 pad_h uint32, 10 pad_w uint32, 11 kernel_h uint32,
        12 kernel_w uint32, 13 stride_h uint32, 14 stride_w uint32, 15 engine Engine,
        16 axis int32=1, 18 dilation uint32*""",
    "Data": f"""1 source string, 4 batch_size uint32, 7 rand_skip uint32, 8 backend Backend,
        9 force_encoded_color bool, 10 prefetch uint32, {_OLD_TRANSFORM}""",
    "Dropout": "1 dropout_ratio float=0.5, 2 scale_train bool=true",
    "Eltwise": "1 operation Operation=SUM, 2 coeff float*, 3 stable_prod_grad bool",
    "Flatten": "1 axis int32=1, 2 end_axis int32=-1",
    "ImageData": f"""1 source string, 4 batch_size uint32, 7 rand_skip uint32, 8 shuffle bool,
        9 new_height uint32, 10 new_width uint32, 11 is_color bool, 12 root_folder string,
        {_OLD_TRANSFORM}""",
    "InnerProduct": """1 num_output uint32, 2 bias_term bool=true, 3 weight_filler Filler,
        4 bias_filler Filler, 5 axis int32=1, 6 transpose bool""",
    "Input": "1 shape Shape*",
    "LRN": """1 local_size uint32=5, 2 alpha float=1, 3 beta float=0.75, 4 norm_region Region,
        5 k float=1, 6 engine Engine""",
    "Pooling": """1 pool Method, 2 kernel_size uint32, 3 stride uint32=1, 4 pad uint32,
        5 kernel_h uint32, 6 kernel_w uint32, 7 stride_h uint32, 8 stride_w uint32, 9 pad_h uint32,
        10 pad_w uint32, 11 engine Engine, 12 global_pooling bool, 13 round_mode Rounding""",
    "Power": "1 power float=1, 2 scale float=1, 3 shift float",
    "ReLU": "1 negative_slope float, 2 engine Engine",
    "Scale": """1 axis int32=1, 2 num_axes int32=1, 3 filler Filler, 4 bias_term bool,
        5 bias_filler Filler""",
    "Softmax": "1 engine Engine, 2 axis int32=1",
    "Transform": """1 scale float=1, 2 mirror bool, 3 crop_size uint32, 4 mean_file string,
        5 mean_value float*, 6 force_color bool, 7 force_gray bool""",
    # Solvers are only ever text, so these numbers are arbitrary and the decimals can stay exact.
    "Solver": """1 net string, 2 train_net string, 3 test_net string*, 4 test_iter int32*,
        5 test_interval int32, 6 base_lr double, 7 display int32, 8 max_iter int32,
        9 lr_policy string, 10 gamma double, 11 power double, 12 momentum double,
        13 weight_decay double, 14 stepsize int32, 15 stepvalue int32*, 16 snapshot int32,
        17 snapshot_prefix string, 18 solver_mode Mode, 19 device_id int32, 20 random_seed int64,
        21 regularization_type string=L2, 22 type string=SGD, 23 solver_type SolverType,
        24 test_initialization bool, 25 average_loss int32, 26 clip_gradients double,
        27 iter_size int32=1, 28 snapshot_after_train bool, 29 test_compute_loss bool,
        30 debug_info bool, 31 snapshot_format SnapshotFormat, 32 net_param Net,
        33 train_net_param Net, 34 test_net_param Net*, 35 train_state State, 36 test_state State*,
        37 momentum2 double=0.999, 38 delta double=1e-08, 39 rms_decay double=0.99,
        40 layer_wise_reduce bool""",
}
_ENUMS = {
    "Backend": "LEVELDB LMDB",
    "Engine": "DEFAULT CAFFE CUDNN",
    "Method": "MAX AVE STOCHASTIC",
    "Mode": "CPU GPU",
    "OldType": """NONE ACCURACY BNLL CONCAT CONVOLUTION DATA DROPOUT EUCLIDEAN_LOSS FLATTEN
        HDF5_DATA HDF5_OUTPUT IM2COL IMAGE_DATA INFOGAIN_LOSS INNER_PRODUCT LRN
        MULTINOMIAL_LOGISTIC_LOSS POOLING RELU SIGMOID SOFTMAX SOFTMAX_LOSS SPLIT TANH
        WINDOW_DATA ELTWISE POWER SIGMOID_CROSS_ENTROPY_LOSS HINGE_LOSS MEMORY_DATA ARGMAX THRESHOLD
        DUMMY_DATA SLICE MVN ABSVAL SILENCE CONTRASTIVE_LOSS EXP DECONVOLUTION""",
    "Operation": "PROD SUM MAX",
    "Phase": "TRAIN TEST",
    "Region": "ACROSS_CHANNELS WITHIN_CHANNEL",
    "Rounding": "CEIL FLOOR",
    "SnapshotFormat": "HDF5 BINARYPROTO",
    "SolverType": "SGD NESTEROV ADAGRAD RMSPROP ADADELTA ADAM",
    "VarianceNorm": "FAN_IN FAN_OUT AVERAGE",
}

Net, Blob, Solver = itemgetter("Net", "Blob", "Solver")(caffe_messages(_MESSAGES, _ENUMS))
