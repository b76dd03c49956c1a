# For each model and policy: the bytes saved for the backward pass, and the floating-point
# operations of each module's matmuls in both passes, by precision.
# Written by `python -m tests.architectures.test_pins`.
architectures/ResNet:
  bf16/f32:
    saved: 103680
    work:
      Conv_0: {bf16: 884736}
      Conv_1: {bf16: 1769472}
      Conv_2: {bf16: 1769472}
      Dense_0: {bf16: 7680}
architectures/VisionTransformer:
  bf16/f32:
    saved: 58128
    work:
      Conv_0: {bf16: 196608}
      (model): {bf16: 76800}
      Dense_0: {bf16: 737280}
      Dense_1: {bf16: 245760}
      Dense_3: {bf16: 491520}
      Dense_2: {bf16: 491520}
      Dense_4: {bf16: 15360}
architectures/RotaryDecoder:
  bf16/f32:
    saved: 67712
    work:
      (model): {f32: 384}
      Embed_0: {bf16: 921600}
      ScanCheckpointRotaryBlock_0: {bf16: 1179648}
      ScanCheckpointRotaryBlock_0/Dense_0: {bf16: 4718592}
      ScanCheckpointRotaryBlock_0/Dense_1: {bf16: 1572864}
      ScanCheckpointRotaryBlock_0/Dense_2: {bf16: 6291456}
      ScanCheckpointRotaryBlock_0/Dense_3: {bf16: 2359296}
  f16/f32:
    saved: 64932
    work:
      (model): {f32: 384}
      Embed_0: {f16: 921600}
      ScanCheckpointRotaryBlock_0: {f16: 1179648}
      ScanCheckpointRotaryBlock_0/Dense_0: {f16: 4718592}
      ScanCheckpointRotaryBlock_0/Dense_1: {f16: 1572864}
      ScanCheckpointRotaryBlock_0/Dense_2: {f16: 6291456}
      ScanCheckpointRotaryBlock_0/Dense_3: {f16: 2359296}
  fp8/f32:
    saved: 67776
    work:
      (model): {f32: 384}
      Embed_0: {bf16: 921600}
      ScanCheckpointRotaryBlock_0: {bf16: 1179648}
      ScanCheckpointRotaryBlock_0/Dense_0: {fp8: 4718592}
      ScanCheckpointRotaryBlock_0/Dense_1: {fp8: 1572864}
      ScanCheckpointRotaryBlock_0/Dense_2: {fp8: 6291456}
      ScanCheckpointRotaryBlock_0/Dense_3: {fp8: 2359296}
architectures/Translator:
  bf16/f32:
    saved: 95720
    work:
      encoder/Dense_0: {bf16: 1179648}
      encoder/Dense_1: {bf16: 589824}
      encoder: {bf16: 442368}
      cached/query: {bf16: 98304}
      cached/key: {bf16: 98304}
      cached/value: {bf16: 98304}
      cached: {bf16: 12288}
      cached/out: {bf16: 98304}
      cross/Dense_0: {bf16: 2359296}
      cross/Dense_1: {bf16: 98304}
      cross: {bf16: 73728}
      head: {bf16: 153600}
architectures/LSTMTagger:
  bf16/f32:
    saved: 174848
    work:
      OptimizedLSTMCell_0: {bf16: 4718592}
      Dense_0: {bf16: 184320}
architectures/UNet:
  bf16/f32:
    saved: 96448
    work:
      (model): {f32: 196608}
      Dense_0: {bf16: 16384}
      Conv_0: {bf16: 884736}
      Conv_1: {bf16: 1769472}
      ConvTranspose_0: {bf16: 786432}
      Conv_2: {bf16: 2654208}
  f16/f32:
    saved: 126208
    work:
      (model): {f32: 196608}
      Dense_0: {f16: 16384}
      Conv_0: {f16: 884736}
      Conv_1: {f16: 1769472}
      ConvTranspose_0: {f16: 786432}
      Conv_2: {f16: 2654208}
  fp8/f32:
    saved: 96448
    work:
      (model): {f32: 196608}
      Dense_0: {bf16: 16384}
      Conv_0: {bf16: 884736}
      Conv_1: {bf16: 1769472}
      ConvTranspose_0: {bf16: 786432}
      Conv_2: {bf16: 2654208}
architectures/VAE:
  bf16/f32:
    saved: 36128
    work:
      Dense_1: {bf16: 196608}
      Dense_0: {bf16: 49152}
      Dense_3: {bf16: 24576}
      Dense_2: {bf16: 294912}
architectures/FourierOperator:
  bf16/f32:
    saved: 66184
    work:
      (model): {complex64: 196608}
      Dense_0: {bf16: 131072}
      Dense_1: {bf16: 393216}
      Dense_2: {bf16: 24576}
architectures/MixtureOfExperts:
  bf16/f32:
    saved: 358548
    work:
      (model): {bf16: 18948096, f32: 49152}
      router: {f32: 73728}
  f16/f32:
    saved: 200116
    work:
      (model): {f16: 18948096, f32: 49152}
      router: {f32: 73728}
  fp8/f32:
    saved: 264404
    work:
      (model): {bf16: 73728, f32: 49152, fp8: 18874368}
      router: {f32: 73728}
architectures/GraphNetwork:
  bf16/f32:
    saved: 29732
    work:
      filter: {bf16: 286720}
      update: {bf16: 98304}
      readout: {bf16: 3072, f32: 2048}
architectures/GRUForecaster:
  bf16/f32:
    saved: 89088
    work:
      cell/dense_i: {bf16: 393216}
      cell/dense_h: {bf16: 1179648}
      head: {bf16: 196608}
architectures/MobileNet:
  bf16/f32:
    saved: 137184
    work:
      expand: {bf16: 884736}
      depthwise: {bf16: 442368}
      excite: {bf16: 12288}
      project: {bf16: 491520}
architectures/StackedGPT:
  bf16/f32:
    saved: 114176
    work:
      embed: {bf16: 921600}
      blocks: {bf16: 884736}
      blocks/qkv: {bf16: 3538944}
      blocks/out: {bf16: 1179648}
architectures/StateSpaceModel:
  bf16/f32:
    saved: 35840
    work:
      project: {bf16: 393216}
      head: {bf16: 196608}
architectures/SpectralCritic:
  bf16/f32:
    saved: 11228405
    work:
      SpectralNorm_0: {bf16: 24832}
      Conv_0: {bf16: 201326592}
      SpectralNorm_1: {bf16: 1049088}
      Conv_1: {bf16: 3221225472}
      SpectralNorm_2: {bf16: 16778240}
      Dense_0: {bf16: 805306368}
      SpectralNorm_3: {bf16: 1536, f32: 516}
      Dense_1: {bf16: 98304}
mixers/Mamba2:
  bf16/f32:
    saved: 105175104
    work:
      project: {bf16: 4865392640}
      (model): {bf16: 2743861248, f32: 37748736}
      Conv_0: {bf16: 62976000}
      out: {bf16: 3221225472}
  f16/f32:
    saved: 101055540
    work:
      project: {f16: 4865392640}
      (model): {f16: 2743861248, f32: 37748736}
      Conv_0: {f16: 62976000}
      out: {f16: 3221225472}
  fp8/f32:
    saved: 101898316
    work:
      project: {fp8: 4865392640}
      (model): {bf16: 2743861248, f32: 37748736}
      Conv_0: {bf16: 62976000}
      out: {fp8: 3221225472}
mixers/LinearAttention:
  bf16/f32:
    saved: 25905152
    work:
      q: {bf16: 1610612736}
      k: {bf16: 1610612736}
      v: {bf16: 1610612736}
      (model): {bf16: 811597824}
      out: {bf16: 1610612736}
mixers/CausalLinearAttention:
  bf16/f32:
    saved: 38387712
    work:
      q: {bf16: 1610612736}
      k: {bf16: 1610612736}
      v: {bf16: 1610612736}
      (model): {bf16: 1610612736}
      out: {bf16: 1610612736}
  f16/f32:
    saved: 29851664
    work:
      q: {f16: 1610612736}
      k: {f16: 1610612736}
      v: {f16: 1610612736}
      (model): {f16: 1610612736}
      out: {f16: 1610612736}
  fp8/f32:
    saved: 36028440
    work:
      q: {fp8: 1610612736}
      k: {fp8: 1610612736}
      v: {fp8: 1610612736}
      (model): {bf16: 1610612736}
      out: {fp8: 1610612736}
mixers/Retention:
  bf16/f32:
    saved: 86687744
    work:
      q: {bf16: 1610612736}
      k: {bf16: 1610612736}
      v: {bf16: 1610612736}
      (model): {bf16: 12884901888}
      out: {bf16: 1610612736}
mixers/GatedLinearAttention:
  bf16/f32:
    saved: 46923776
    work:
      q: {bf16: 1610612736}
      k: {bf16: 1610612736}
      v: {bf16: 1610612736}
      gate_down: {bf16: 100663296}
      gate_up: {bf16: 100663296}
      (model): {bf16: 1610612736}
      out: {bf16: 1610612736}
layouts/gelu:
  bf16/f32:
    saved: 1992704
    work:
      Dense_0: {bf16: 16777216}
      Block_0/Dense_0: {bf16: 50331648}
      Block_0/Dense_1: {bf16: 50331648}
      Block_1/Dense_0: {bf16: 50331648}
      Block_1/Dense_1: {bf16: 50331648}
      Dense_1: {bf16: 6291456}
layouts/gated:
  bf16/f32:
    saved: 2533376
    work:
      Dense_0: {bf16: 16777216}
      Gated_0/Dense_1: {bf16: 50331648}
      Gated_0/Dense_2: {bf16: 50331648}
      Gated_0/Dense_0: {bf16: 50331648}
      Gated_1/Dense_1: {bf16: 50331648}
      Gated_1/Dense_2: {bf16: 50331648}
      Gated_1/Dense_0: {bf16: 50331648}
      Dense_1: {bf16: 6291456}
layouts/attention:
  bf16/f32:
    saved: 3934208
    work:
      Dense_0: {bf16: 16777216}
      Attending_0/MultiHeadAttention_0/query: {bf16: 25165824}
      Attending_0/MultiHeadAttention_0/key: {bf16: 25165824}
      Attending_0/MultiHeadAttention_0/value: {bf16: 25165824}
      Attending_0/MultiHeadAttention_0: {bf16: 117440512}
      Attending_0/MultiHeadAttention_0/out: {bf16: 25165824}
      Attending_0/Block_0/Dense_0: {bf16: 50331648}
      Attending_0/Block_0/Dense_1: {bf16: 50331648}
      Attending_1/MultiHeadAttention_0/query: {bf16: 25165824}
      Attending_1/MultiHeadAttention_0/key: {bf16: 25165824}
      Attending_1/MultiHeadAttention_0/value: {bf16: 25165824}
      Attending_1/MultiHeadAttention_0: {bf16: 117440512}
      Attending_1/MultiHeadAttention_0/out: {bf16: 25165824}
      Attending_1/Block_0/Dense_0: {bf16: 50331648}
      Attending_1/Block_0/Dense_1: {bf16: 50331648}
      Dense_1: {bf16: 6291456}
layouts/relu:
  bf16/f32:
    saved: 608256
    work:
      Dense_0: {bf16: 16777216}
      Rectified_0/Dense_0: {bf16: 25165824}
      Rectified_1/Dense_0: {bf16: 25165824}
      Dense_1: {bf16: 6291456}
layouts/conv:
  bf16/f32:
    saved: 1215488
    work:
      Dense_0: {bf16: 16777216}
      Convolving_0/Conv_0: {bf16: 75497472}
      Convolving_0/Conv_1: {bf16: 75497472}
      Convolving_1/Conv_0: {bf16: 75497472}
      Convolving_1/Conv_1: {bf16: 75497472}
      Dense_1: {bf16: 6291456}
layouts/scanned:
  bf16/f32:
    saved: 2725888
    work:
      Dense_0: {bf16: 16777216}
      ScanBlock_0/Dense_0: {bf16: 150994944}
      ScanBlock_0/Dense_1: {bf16: 150994944}
      Dense_1: {bf16: 6291456}
layouts/checkpointed:
  bf16/f32:
    saved: 600064
    work:
      Dense_0: {bf16: 16777216}
      CheckpointBlock_0/Dense_0: {bf16: 67108864}
      CheckpointBlock_0/Dense_1: {bf16: 50331648}
      CheckpointBlock_1/Dense_0: {bf16: 67108864}
      CheckpointBlock_1/Dense_1: {bf16: 50331648}
      Dense_1: {bf16: 6291456}
layouts/scanned and checkpointed:
  bf16/f32:
    saved: 722944
    work:
      Dense_0: {bf16: 16777216}
      ScanCheckpointGated_0/Dense_1: {bf16: 201326592}
      ScanCheckpointGated_0/Dense_2: {bf16: 201326592}
      ScanCheckpointGated_0/Dense_0: {bf16: 150994944}
      Dense_1: {bf16: 6291456}
libraries/linen:
  bf16/f32:
    saved: 45824
    work:
      first: {bf16: 524288}
      second: {bf16: 786432}
      head: {bf16: 786432}
libraries/nnx:
  bf16/f32:
    saved: 45824
    work:
      first: {bf16: 524288}
      second: {bf16: 786432}
      head: {bf16: 786432}
libraries/equinox:
  bf16/f32:
    saved: 78592
    work:
      first: {bf16: 524288}
      second: {bf16: 786432}
      head: {bf16: 786432}
libraries/haiku:
  bf16/f32:
    saved: 45824
    work:
      first: {bf16: 524288}
      second: {bf16: 786432}
      head: {bf16: 786432}
benchmarks/transformer:
  bf16/f32:
    saved: 672694276
    work:
      MultiHeadDotProductAttention_0/query: {bf16: 51539607552}
      MultiHeadDotProductAttention_0/key: {bf16: 51539607552}
      MultiHeadDotProductAttention_0/value: {bf16: 51539607552}
      MultiHeadDotProductAttention_0: {bf16: 120259084288}
      MultiHeadDotProductAttention_0/out: {bf16: 51539607552}
      Dense_0: {bf16: 206158430208}
      Dense_1: {bf16: 206158430208}
      MultiHeadDotProductAttention_1/query: {bf16: 51539607552}
      MultiHeadDotProductAttention_1/key: {bf16: 51539607552}
      MultiHeadDotProductAttention_1/value: {bf16: 51539607552}
      MultiHeadDotProductAttention_1: {bf16: 120259084288}
      MultiHeadDotProductAttention_1/out: {bf16: 51539607552}
      Dense_2: {bf16: 206158430208}
      Dense_3: {bf16: 206158430208}
      Dense_4: {bf16: 412316860416}
benchmarks/decoder:
  bf16/f32:
    saved: 710115332
    work:
      Dense_0: {bf16: 51539607552}
      Dense_1: {bf16: 51539607552}
      Dense_2: {bf16: 51539607552}
      (model): {bf16: 240518168576}
      Dense_3: {bf16: 51539607552}
      Dense_4: {bf16: 154618822656}
      Dense_5: {bf16: 154618822656}
      Dense_6: {bf16: 154618822656}
      Dense_7: {bf16: 51539607552}
      Dense_8: {bf16: 51539607552}
      Dense_9: {bf16: 51539607552}
      Dense_10: {bf16: 51539607552}
      Dense_11: {bf16: 154618822656}
      Dense_12: {bf16: 154618822656}
      Dense_13: {bf16: 154618822656}
      Dense_14: {bf16: 412316860416}
  f16/f32:
    saved: 509149248
    work:
      Dense_0: {f16: 51539607552}
      Dense_1: {f16: 51539607552}
      Dense_2: {f16: 51539607552}
      (model): {f16: 240518168576}
      Dense_3: {f16: 51539607552}
      Dense_4: {f16: 154618822656}
      Dense_5: {f16: 154618822656}
      Dense_6: {f16: 154618822656}
      Dense_7: {f16: 51539607552}
      Dense_8: {f16: 51539607552}
      Dense_9: {f16: 51539607552}
      Dense_10: {f16: 51539607552}
      Dense_11: {f16: 154618822656}
      Dense_12: {f16: 154618822656}
      Dense_13: {f16: 154618822656}
      Dense_14: {f16: 412316860416}
  fp8/f32:
    saved: 582189148
    work:
      Dense_0: {fp8: 51539607552}
      Dense_1: {fp8: 51539607552}
      Dense_2: {fp8: 51539607552}
      (model): {bf16: 240518168576}
      Dense_3: {fp8: 51539607552}
      Dense_4: {fp8: 154618822656}
      Dense_5: {fp8: 154618822656}
      Dense_6: {fp8: 154618822656}
      Dense_7: {fp8: 51539607552}
      Dense_8: {fp8: 51539607552}
      Dense_9: {fp8: 51539607552}
      Dense_10: {fp8: 51539607552}
      Dense_11: {fp8: 154618822656}
      Dense_12: {fp8: 154618822656}
      Dense_13: {fp8: 154618822656}
      Dense_14: {bf16: 412316860416}
benchmarks/scanned:
  bf16/f32:
    saved: 83984388
    work:
      ScanCheckpointDecoderLayer_0: {bf16: 309237645312}
      ScanCheckpointDecoderLayer_0/Dense_0: {bf16: 137438953472}
      ScanCheckpointDecoderLayer_0/Dense_1: {bf16: 137438953472}
      ScanCheckpointDecoderLayer_0/Dense_2: {bf16: 137438953472}
      ScanCheckpointDecoderLayer_0/Dense_3: {bf16: 137438953472}
      ScanCheckpointDecoderLayer_0/Dense_4: {bf16: 412316860416}
      ScanCheckpointDecoderLayer_0/Dense_5: {bf16: 412316860416}
      ScanCheckpointDecoderLayer_0/Dense_6: {bf16: 309237645312}
      Dense_0: {bf16: 412316860416}
benchmarks/experts:
  bf16/f32:
    saved: 909934852
    work:
      Dense_0: {bf16: 51539607552}
      Dense_1: {bf16: 51539607552}
      Dense_2: {bf16: 51539607552}
      (model): {bf16: 240518168576}
      Dense_3: {bf16: 51539607552}
      Mixture_0: {bf16: 154618822656}
      Mixture_0/Dense_0: {f32: 1610612736}
      Dense_4: {bf16: 51539607552}
      Dense_5: {bf16: 51539607552}
      Dense_6: {bf16: 51539607552}
      Dense_7: {bf16: 51539607552}
      Mixture_1: {bf16: 154618822656}
      Mixture_1/Dense_0: {f32: 1610612736}
      Dense_8: {bf16: 412316860416}
  f16/f32:
    saved: 646316328
    work:
      Dense_0: {f16: 51539607552}
      Dense_1: {f16: 51539607552}
      Dense_2: {f16: 51539607552}
      (model): {f16: 240518168576}
      Dense_3: {f16: 51539607552}
      Mixture_0: {f16: 154618822656}
      Mixture_0/Dense_0: {f32: 1610612736}
      Dense_4: {f16: 51539607552}
      Dense_5: {f16: 51539607552}
      Dense_6: {f16: 51539607552}
      Dense_7: {f16: 51539607552}
      Mixture_1: {f16: 154618822656}
      Mixture_1/Dense_0: {f32: 1610612736}
      Dense_8: {f16: 412316860416}
  fp8/f32:
    saved: 867991860
    work:
      Dense_0: {fp8: 51539607552}
      Dense_1: {fp8: 51539607552}
      Dense_2: {fp8: 51539607552}
      (model): {bf16: 240518168576}
      Dense_3: {fp8: 51539607552}
      Mixture_0: {fp8: 154618822656}
      Mixture_0/Dense_0: {f32: 1610612736}
      Dense_4: {fp8: 51539607552}
      Dense_5: {fp8: 51539607552}
      Dense_6: {fp8: 51539607552}
      Dense_7: {fp8: 51539607552}
      Mixture_1: {fp8: 154618822656}
      Mixture_1/Dense_0: {f32: 1610612736}
      Dense_8: {bf16: 412316860416}
benchmarks/long:
  bf16/f32:
    saved: 559906820
    work:
      MultiHeadDotProductAttention_0/query: {bf16: 28991029248}
      MultiHeadDotProductAttention_0/key: {bf16: 28991029248}
      MultiHeadDotProductAttention_0/value: {bf16: 28991029248}
      MultiHeadDotProductAttention_0: {bf16: 180388626432}
      MultiHeadDotProductAttention_0/out: {bf16: 28991029248}
      Dense_0: {bf16: 115964116992}
      Dense_1: {bf16: 115964116992}
      MultiHeadDotProductAttention_1/query: {bf16: 28991029248}
      MultiHeadDotProductAttention_1/key: {bf16: 28991029248}
      MultiHeadDotProductAttention_1/value: {bf16: 28991029248}
      MultiHeadDotProductAttention_1: {bf16: 180388626432}
      MultiHeadDotProductAttention_1/out: {bf16: 28991029248}
      Dense_2: {bf16: 115964116992}
      Dense_3: {bf16: 115964116992}
      Dense_4: {bf16: 1898912415744}
  f16/f32:
    saved: 396582968
    work:
      MultiHeadDotProductAttention_0/query: {f16: 28991029248}
      MultiHeadDotProductAttention_0/key: {f16: 28991029248}
      MultiHeadDotProductAttention_0/value: {f16: 28991029248}
      MultiHeadDotProductAttention_0: {f16: 180388626432}
      MultiHeadDotProductAttention_0/out: {f16: 28991029248}
      Dense_0: {f16: 115964116992}
      Dense_1: {f16: 115964116992}
      MultiHeadDotProductAttention_1/query: {f16: 28991029248}
      MultiHeadDotProductAttention_1/key: {f16: 28991029248}
      MultiHeadDotProductAttention_1/value: {f16: 28991029248}
      MultiHeadDotProductAttention_1: {f16: 180388626432}
      MultiHeadDotProductAttention_1/out: {f16: 28991029248}
      Dense_2: {f16: 115964116992}
      Dense_3: {f16: 115964116992}
      Dense_4: {f16: 1898912415744}
  fp8/f32:
    saved: 457670740
    work:
      MultiHeadDotProductAttention_0/query: {fp8: 28991029248}
      MultiHeadDotProductAttention_0/key: {fp8: 28991029248}
      MultiHeadDotProductAttention_0/value: {fp8: 28991029248}
      MultiHeadDotProductAttention_0: {bf16: 180388626432}
      MultiHeadDotProductAttention_0/out: {fp8: 28991029248}
      Dense_0: {fp8: 115964116992}
      Dense_1: {fp8: 115964116992}
      MultiHeadDotProductAttention_1/query: {fp8: 28991029248}
      MultiHeadDotProductAttention_1/key: {fp8: 28991029248}
      MultiHeadDotProductAttention_1/value: {fp8: 28991029248}
      MultiHeadDotProductAttention_1: {bf16: 180388626432}
      MultiHeadDotProductAttention_1/out: {fp8: 28991029248}
      Dense_2: {fp8: 115964116992}
      Dense_3: {fp8: 115964116992}
      Dense_4: {bf16: 1898912415744}
benchmarks/encoder:
  bf16/f32:
    saved: 495239172
    work:
      MultiHeadDotProductAttention_0/query: {bf16: 28991029248}
      MultiHeadDotProductAttention_0/key: {bf16: 28991029248}
      MultiHeadDotProductAttention_0/value: {bf16: 28991029248}
      MultiHeadDotProductAttention_0: {bf16: 45097156608}
      MultiHeadDotProductAttention_0/out: {bf16: 28991029248}
      Dense_0: {bf16: 115964116992}
      Dense_1: {bf16: 115964116992}
      MultiHeadDotProductAttention_1/query: {bf16: 28991029248}
      MultiHeadDotProductAttention_1/key: {bf16: 28991029248}
      MultiHeadDotProductAttention_1/value: {bf16: 28991029248}
      MultiHeadDotProductAttention_1: {bf16: 45097156608}
      MultiHeadDotProductAttention_1/out: {bf16: 28991029248}
      Dense_2: {bf16: 115964116992}
      Dense_3: {bf16: 115964116992}
      Dense_4: {bf16: 309237645312}
benchmarks/vit:
  bf16/f32:
    saved: 709824516
    work:
      Conv_0: {bf16: 29595009024}
      MultiHeadDotProductAttention_0/query: {bf16: 44619005952}
      MultiHeadDotProductAttention_0/key: {bf16: 44619005952}
      MultiHeadDotProductAttention_0/value: {bf16: 44619005952}
      MultiHeadDotProductAttention_0: {bf16: 26705559552}
      MultiHeadDotProductAttention_0/out: {bf16: 44619005952}
      Dense_0: {bf16: 178476023808}
      Dense_1: {bf16: 178476023808}
      MultiHeadDotProductAttention_1/query: {bf16: 44619005952}
      MultiHeadDotProductAttention_1/key: {bf16: 44619005952}
      MultiHeadDotProductAttention_1/value: {bf16: 44619005952}
      MultiHeadDotProductAttention_1: {bf16: 26705559552}
      MultiHeadDotProductAttention_1/out: {bf16: 44619005952}
      Dense_2: {bf16: 178476023808}
      Dense_3: {bf16: 178476023808}
      Dense_4: {bf16: 294912000}
benchmarks/mlp:
  bf16/f32:
    saved: 402685956
    work:
      Dense_0: {bf16: 549755813888}
      Dense_1: {bf16: 824633720832}
      Dense_2: {bf16: 824633720832}
  f16/f32:
    saved: 469893128
    work:
      Dense_0: {f16: 549755813888}
      Dense_1: {f16: 824633720832}
      Dense_2: {f16: 824633720832}
  fp8/f32:
    saved: 385908752
    work:
      Dense_0: {fp8: 549755813888}
      Dense_1: {fp8: 824633720832}
      Dense_2: {bf16: 824633720832}
benchmarks/cnn:
  bf16/f32:
    saved: 310686724
    work:
      Conv_0: {bf16: 7247757312}
      Conv_1: {bf16: 115964116992}
      Conv_2: {bf16: 115964116992}
      Dense_0: {bf16: 6442450944}
      Dense_1: {bf16: 393216000}
benchmarks/resnet:
  bf16/f32:
    saved: 2404752388
    work:
      Conv_0: {bf16: 60423143424}
      Conv_1: {bf16: 9865003008}
      Conv_2: {bf16: 88785027072}
      Conv_3: {bf16: 39460012032}
      Conv_4: {bf16: 39460012032}
      Conv_5: {bf16: 39460012032}
      Conv_6: {bf16: 88785027072}
      Conv_7: {bf16: 39460012032}
      Conv_8: {bf16: 78920024064}
      Conv_9: {bf16: 88785027072}
      Conv_10: {bf16: 39460012032}
      Conv_11: {bf16: 78920024064}
      Dense_0: {bf16: 393216000}
  f16/f32:
    saved: 2047425544
    work:
      Conv_0: {f16: 60423143424}
      Conv_1: {f16: 9865003008}
      Conv_2: {f16: 88785027072}
      Conv_3: {f16: 39460012032}
      Conv_4: {f16: 39460012032}
      Conv_5: {f16: 39460012032}
      Conv_6: {f16: 88785027072}
      Conv_7: {f16: 39460012032}
      Conv_8: {f16: 78920024064}
      Conv_9: {f16: 88785027072}
      Conv_10: {f16: 39460012032}
      Conv_11: {f16: 78920024064}
      Dense_0: {f16: 393216000}
  fp8/f32:
    saved: 2404752388
    work:
      Conv_0: {bf16: 60423143424}
      Conv_1: {bf16: 9865003008}
      Conv_2: {bf16: 88785027072}
      Conv_3: {bf16: 39460012032}
      Conv_4: {bf16: 39460012032}
      Conv_5: {bf16: 39460012032}
      Conv_6: {bf16: 88785027072}
      Conv_7: {bf16: 39460012032}
      Conv_8: {bf16: 78920024064}
      Conv_9: {bf16: 88785027072}
      Conv_10: {bf16: 39460012032}
      Conv_11: {bf16: 78920024064}
      Dense_0: {bf16: 393216000}
benchmarks/grouped:
  bf16/f32:
    saved: 702251012
    work:
      Dense_0: {bf16: 51539607552}
      Dense_1: {bf16: 12884901888}
      Dense_2: {bf16: 12884901888}
      (model): {bf16: 240518168576}
      Dense_3: {bf16: 51539607552}
      Dense_4: {bf16: 154618822656}
      Dense_5: {bf16: 154618822656}
      Dense_6: {bf16: 154618822656}
      Dense_7: {bf16: 51539607552}
      Dense_8: {bf16: 12884901888}
      Dense_9: {bf16: 12884901888}
      Dense_10: {bf16: 51539607552}
      Dense_11: {bf16: 154618822656}
      Dense_12: {bf16: 154618822656}
      Dense_13: {bf16: 154618822656}
      Dense_14: {bf16: 1610612736000}
benchmarks/scanned without checkpoints:
  bf16/f32:
    saved: 655589380
    work:
      ScanDecoderLayer_0: {bf16: 240518168576}
      ScanDecoderLayer_0/Dense_0: {bf16: 103079215104}
      ScanDecoderLayer_0/Dense_1: {bf16: 103079215104}
      ScanDecoderLayer_0/Dense_2: {bf16: 103079215104}
      ScanDecoderLayer_0/Dense_3: {bf16: 103079215104}
      ScanDecoderLayer_0/Dense_4: {bf16: 309237645312}
      ScanDecoderLayer_0/Dense_5: {bf16: 309237645312}
      ScanDecoderLayer_0/Dense_6: {bf16: 309237645312}
      Dense_0: {bf16: 412316860416}
modules/linen Stack:
  bf16/f32:
    saved: 3088
    work:
      blocks_0/router: {bf16: 4096}
      blocks_0/mlp: {bf16: 6144}
      blocks_1/router: {bf16: 6144}
      blocks_1/mlp: {bf16: 6144}
      head: {bf16: 1152}
modules/linen Autoencoder:
  bf16/f32:
    saved: 3712
    work:
      encoder/router: {bf16: 4096}
      encoder/mlp: {bf16: 6144}
      (model): {bf16: 12288}
      decoders_0: {bf16: 6144}
      decoders_1: {bf16: 6144}
modules/linen Noisy:
  bf16/f32:
    saved: 1600
    work:
      Dense_0: {bf16: 4096}
      Dense_1: {bf16: 6144}
modules/nnx Stack:
  bf16/f32:
    saved: 3088
    work:
      blocks/0/router: {bf16: 4096}
      blocks/0/mlp: {bf16: 6144}
      blocks/1/router: {bf16: 6144}
      blocks/1/mlp: {bf16: 6144}
      (model): {bf16: 1152}
modules/nnx Noisy:
  bf16/f32:
    saved: 1280
    work:
      linear: {bf16: 4096}
examples/demo:
  bf16/f32:
    saved: 11554052
    work:
      Block_0/attn/c_attn: {bf16: 1207959552}
      Block_0/attn: {bf16: 117440512}
      Block_0/attn/c_proj: {bf16: 402653184}
      Block_0/mlp/c_fc: {bf16: 1610612736}
      Block_0/mlp/c_proj: {bf16: 1610612736}
      Dense_0: {bf16: 100663296}
examples/digits:
  bf16/f32:
    saved: 39684
    work:
      Dense_1: {bf16: 2097152}
      Dense_0: {bf16: 491520}
examples/force_field:
  bf16/f32:
    saved: 3040064
    work:
      Dense_0: {bf16: 2555904}
      Dense_1: {bf16: 25559040}
      Dense_3: {bf16: 5111808}
      Dense_2: {bf16: 5111808}
      Dense_4: {bf16: 5111808}
      Dense_5: {bf16: 25559040}
      Dense_7: {bf16: 5111808}
      Dense_6: {bf16: 5111808}
      Dense_9: {bf16: 5111808}
      Dense_8: {bf16: 133120}
examples/gpt2:
  bf16/f32:
    saved: 332672516
    work:
      wte: {bf16: 948569112576}
      h_0/attn/c_attn: {bf16: 43486543872}
      h_0/attn: {bf16: 22548578304}
      h_0/attn/c_proj: {bf16: 14495514624}
      h_0/mlp/c_fc: {bf16: 57982058496}
      h_0/mlp/c_proj: {bf16: 57982058496}
      h_1/attn/c_attn: {bf16: 43486543872}
      h_1/attn: {bf16: 22548578304}
      h_1/attn/c_proj: {bf16: 14495514624}
      h_1/mlp/c_fc: {bf16: 57982058496}
      h_1/mlp/c_proj: {bf16: 57982058496}
examples/language_model:
  bf16/f32:
    saved: 22693892
    work:
      blocks/0/attention/query: {bf16: 402653184}
      blocks/0/attention/key: {bf16: 402653184}
      blocks/0/attention/value: {bf16: 402653184}
      blocks/0/attention: {bf16: 3758096384}
      blocks/0/attention/out: {bf16: 402653184}
      blocks/0/up: {bf16: 1610612736}
      blocks/0/down: {bf16: 1610612736}
      head: {bf16: 402653184}
examples/llama:
  bf16/f32:
    saved: 207667204
    work:
      embed_tokens: {bf16: 695784701952}
      layers: {bf16: 652298158080}
      layers/q_proj: {bf16: 326149079040}
      layers/k_proj: {bf16: 108716359680}
      layers/v_proj: {bf16: 108716359680}
      layers/o_proj: {bf16: 326149079040}
      layers/gate_proj: {bf16: 869730877440}
      layers/up_proj: {bf16: 869730877440}
      layers/down_proj: {bf16: 652298158080}
examples/lora:
  bf16/f32:
    saved: 287374852
    work:
      base/wte: {bf16: 948569112576}
      base/h_0/attn/c_attn: {bf16: 43637538816, f32: 452984832}
      base/h_0/attn: {bf16: 22548578304}
      base/h_0/attn/c_proj: {bf16: 14646509568, f32: 150994944}
      base/h_0/mlp/c_fc: {bf16: 58133053440, f32: 603979776}
      base/h_0/mlp/c_proj: {bf16: 58586038272, f32: 150994944}
examples/smollm:
  bf16/f32:
    saved: 207667204
    work:
      embed_tokens: {bf16: 695784701952}
      layers: {bf16: 652298158080}
      layers/q_proj: {bf16: 330678927360, f32: 4529848320}
      layers/k_proj: {bf16: 113246208000, f32: 1509949440}
      layers/v_proj: {bf16: 113246208000, f32: 1509949440}
      layers/o_proj: {bf16: 330678927360, f32: 4529848320}
      layers/gate_proj: {bf16: 874260725760, f32: 12079595520}
      layers/up_proj: {bf16: 874260725760, f32: 12079595520}
      layers/down_proj: {bf16: 664377753600, f32: 3397386240}
  f16/f32:
    saved: 212895384
    work:
      embed_tokens: {f16: 695784701952}
      layers: {f16: 652298158080}
      layers/q_proj: {f16: 330678927360, f32: 4529848320}
      layers/k_proj: {f16: 113246208000, f32: 1509949440}
      layers/v_proj: {f16: 113246208000, f32: 1509949440}
      layers/o_proj: {f16: 330678927360, f32: 4529848320}
      layers/gate_proj: {f16: 874260725760, f32: 12079595520}
      layers/up_proj: {f16: 874260725760, f32: 12079595520}
      layers/down_proj: {f16: 664377753600, f32: 3397386240}
  fp8/f32:
    saved: 207668524
    work:
      embed_tokens: {bf16: 695784701952}
      layers: {bf16: 652298158080}
      layers/q_proj: {bf16: 4529848320, f32: 4529848320, fp8: 326149079040}
      layers/k_proj: {bf16: 4529848320, f32: 1509949440, fp8: 108716359680}
      layers/v_proj: {bf16: 4529848320, f32: 1509949440, fp8: 108716359680}
      layers/o_proj: {bf16: 4529848320, f32: 4529848320, fp8: 326149079040}
      layers/gate_proj: {bf16: 4529848320, f32: 12079595520, fp8: 869730877440}
      layers/up_proj: {bf16: 4529848320, f32: 12079595520, fp8: 869730877440}
      layers/down_proj: {bf16: 12079595520, f32: 3397386240, fp8: 652298158080}
