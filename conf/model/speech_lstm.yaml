# A time-delay front end, and an LSTM with peepholes and a projection.
# $width and $outputs are taken from the data, and a LazyLinear finds its own input's width.
_target_: torchnerv.nn.Network
inputs: { x: $width }
outputs: [logits]
sizes: { front: 128, c: 192, r: 96 } # the front end, the cell and its projection
backend: auto

layers:
  norm: { _target_: torchnerv.nn.Normalize, size: $width }
  near: &concat { _target_: torchnerv.nn.Concat }
  near_mix: &front { _target_: torch.nn.LazyLinear, out_features: "${model.sizes.front}" }
  low: &relu { _target_: torch.nn.ReLU }
  far: *concat
  far_mix: *front
  front: *relu

  both: *concat
  i_mix: &gate { _target_: torch.nn.LazyLinear, out_features: "${model.sizes.c}" }
  i_peep: &peephole { _target_: torchnerv.nn.Scale, size: "${model.sizes.c}", init: 0.0 }
  i_sum: &add { _target_: torchnerv.nn.Add }
  i: &sigmoid { _target_: torch.nn.Sigmoid }
  f_mix: *gate
  f_peep: *peephole
  f_sum: *add
  f: *sigmoid
  g_mix: *gate
  g: &tanh { _target_: torch.nn.Tanh }
  kept: &multiply { _target_: torchnerv.nn.Multiply }
  new: *multiply
  c: *add
  o_mix: *gate
  o_peep: *peephole
  o_sum: *add
  o: *sigmoid
  squashed: *tanh
  m: *multiply
  r: { _target_: torch.nn.LazyLinear, out_features: "${model.sizes.r}", bias: false }

  logits: { _target_: torch.nn.LazyLinear, out_features: $outputs }

connections:
  norm: x
  near: [norm@-4, norm@-3, norm@-2, norm@-1, norm]
  near_mix: near
  low: near_mix
  far: [low@-6, low@-3, low]
  far_mix: far
  front: far_mix

  both: [front, r@-1]
  # i = sigmoid(W_i [front, r'] + p_i c'), where ' is the step before
  i_mix: both
  i_peep: c@-1
  i_sum: [i_mix, i_peep]
  i: i_sum
  # f = sigmoid(W_f [front, r'] + p_f c')
  f_mix: both
  f_peep: c@-1
  f_sum: [f_mix, f_peep]
  f: f_sum
  # c = f c' + i tanh(W_g [front, r'])
  g_mix: both
  g: g_mix
  kept: [f, c@-1]
  new: [i, g]
  c: [kept, new]
  # o = sigmoid(W_o [front, r'] + p_o c)
  o_mix: both
  o_peep: c
  o_sum: [o_mix, o_peep]
  o: o_sum
  # r = W_r (o tanh(c))
  squashed: c
  m: [o, squashed]
  r: m

  logits: r
