//! Each tuned operation against the reference, and against itself bit for bit.

use std::ops::Range;

use candle_core::Tensor;

use super::testing::{
    Narrow, assert_close, biased, bits, fastest, noise, reference, tuned, tuned_at, uniform,
};
use super::*;

fn tensor(values: &[f32], width: usize) -> Tensor {
    Tensor::from_slice(values, (values.len() / width, width), &candle_core::Device::Cpu).unwrap()
}

fn values(tensor: Result<Tensor>) -> Vec<f32> {
    tensor.unwrap().flatten_all().unwrap().to_vec1().unwrap()
}

/// Checks that `compute(backend, rows)` is close to the reference, and has the same bits on every
/// tuned backend however the rows are cut up.
fn check(rows: usize, compute: impl Fn(&dyn Backend, Range<usize>) -> Vec<f32>) {
    check_on(&tuned(), 1e-4, rows, compute);
}

fn check_on(
    backends: &[Box<dyn Backend>],
    tolerance: f32,
    rows: usize,
    compute: impl Fn(&dyn Backend, Range<usize>) -> Vec<f32>,
) {
    let whole = compute(&*backends[0], 0..rows);
    assert_close(&whole, &compute(&*reference(), 0..rows), tolerance);
    for backend in backends {
        for size in [1, 2, 3, 4, 5, 7, 13, rows] {
            let pieces = (0..rows).step_by(size).map(|at| at..rows.min(at + size));
            let joined: Vec<f32> = pieces.flat_map(|rows| compute(&**backend, rows)).collect();
            assert_eq!(bits(&joined), bits(&whole), "{backend}, {size} rows at a time");
        }
    }
}

fn cut(matrix: &[f32], width: usize, rows: &Range<usize>) -> Tensor {
    tensor(&matrix[rows.start * width..rows.end * width], width)
}

#[test]
fn linear_with_each_epilogue_order_and_awkward_shape() {
    for (rows, inputs, outputs) in [(20, 1, 1), (20, 37, 50), (14, 64, 64), (61, 1400, 17)] {
        let (x, residual) = (noise(1, rows * inputs), noise(2, rows * outputs));
        let weight = noise(3, inputs * outputs);
        for order in [Order::InputsByOutputs, Order::OutputsByInputs] {
            let matrix = Matrix { values: &weight, inputs, outputs, order };
            for epilogue in 0..6 {
                check(rows, |backend, rows| {
                    let residual = cut(&residual, outputs, &rows);
                    let then = [
                        Epilogue::Keep,
                        Epilogue::Gelu,
                        Epilogue::Add(&residual),
                        Epilogue::Gate(&residual),
                        Epilogue::ErfGelu,
                        Epilogue::GeluGate(&residual),
                        Epilogue::ErfGeluGate(&residual),
                    ][epilogue];
                    let linear = backend.linear(matrix, Some(noise(4, outputs))).unwrap();
                    values(linear.forward(&cut(&x, inputs, &rows), then, Weights::Exact))
                });
            }
        }
    }
}

#[test]
fn weights_of_16_bits_give_the_bits_of_their_fp32_values() {
    for (format, inputs, outputs) in [
        (Format::Bf16, 37, 50),
        (Format::F16, 37, 50),
        (Format::Bf16, 1, 1),
        (Format::F16, 256, 33),
    ] {
        let (x, narrow) =
            (noise(1, 20 * inputs), Narrow::rounding(&noise(2, inputs * outputs), format));
        for (backend, order) in
            tuned().iter().flat_map(|b| [(b, Order::InputsByOutputs), (b, Order::OutputsByInputs)])
        {
            let all = |stored: &dyn Stored| {
                let mut table =
                    backend.table(Matrix { values: stored, inputs, outputs, order }).unwrap();
                table.build_copy(&tensor(&x, inputs)).unwrap();
                let mut all = values(table.embed(&[0, outputs as u32 - 1], None));
                for x in [1, 2, 3, 4, 5, 6, 20].map(|rows| cut(&x, inputs, &(0..rows))) {
                    all.extend(table.logits(&x, Weights::Exact).unwrap());
                    all.extend(table.logits(&x, Weights::Draft).unwrap());
                    all.extend(
                        table
                            .argmax(&x, Weights::Exact)
                            .unwrap()
                            .iter()
                            .map(|id| id.unwrap() as f32),
                    );
                }
                bits(&all)
            };
            assert_eq!(all(&narrow), all(&narrow.0), "{backend}, {format:?}");
        }
    }
    let spoilt = Narrow::rounding(&[1.0, 1e9], Format::F16);
    let matrix = Matrix { values: &spoilt, inputs: 2, outputs: 1, order: Order::OutputsByInputs };
    assert!(tuned()[0].table(matrix).is_err());
}

#[test]
fn rotary_positions_with_and_without_head_norms() {
    for (head_size, normed) in [(2, false), (10, true), (64, false), (64, true)] {
        let shape = KvShape { layers: 1, heads: 4, kv_heads: 2, head_size };
        let (qkv, angles) = (noise(1, 20 * shape.qkv_width()), noise(2, 20 * head_size));
        check(20, |backend, rows| {
            let (queries, keys) = (noise(3, head_size), noise(4, head_size));
            let norms =
                HeadNorms { queries, keys, values: Some(noise(5, head_size)), epsilon: 1e-3 };
            let rotary = backend.rotary(shape, normed.then_some(norms)).unwrap();
            let angles = &angles[rows.start * head_size..rows.end * head_size];
            values(rotary.forward(&cut(&qkv, shape.qkv_width(), &rows), angles))
        });
    }
}

#[test]
fn int8_layers_are_near_the_reference_and_have_fixed_bits() {
    let backends = tuned_at(Precision::Int8);
    for (inputs, outputs) in [(1, 1), (37, 50), (130, 33), (515, 17)] {
        let x = noise(1, 14 * inputs);
        let weight: Vec<f32> =
            noise(3, inputs * outputs).iter().map(|w| w / (inputs as f32).sqrt()).collect();
        let matrix = Matrix { values: &weight, inputs, outputs, order: Order::OutputsByInputs };
        let table = |backend: &dyn Backend| {
            let mut table = backend.table(matrix).unwrap();
            table.build_copy(&tensor(&x, inputs)).unwrap();
            table
        };
        check_on(&backends, 0.01, 14, |backend, rows| {
            let linear = backend.linear(matrix, Some(noise(4, outputs))).unwrap();
            values(linear.forward(&cut(&x, inputs, &rows), Epilogue::Gelu, Weights::Exact))
        });
        check_on(&backends, 0.01, 14, |backend, rows| {
            table(backend).logits(&cut(&x, inputs, &rows), Weights::Exact).unwrap()
        });
        check_on(&backends, 0.001, 1, |backend, _| {
            values(table(backend).embed(&[outputs as u32 - 1], None))
        });
    }
}

#[test]
fn four_bit_layers_are_roughly_right_and_have_fixed_bits() {
    for (inputs, outputs) in [(1, 1), (37, 50), (130, 33), (515, 17)] {
        let scaled = |w: &f32| w / (inputs as f32).sqrt();
        // The second pair makes the largest sums that a run can have.
        let steep: Vec<f32> = (0..inputs * outputs).map(|at| f32::from(at % 64 > 0)).collect();
        for (x, weight) in
            [(noise(1, 14 * inputs), noise(3, inputs * outputs)), (vec![1.0; 14 * inputs], steep)]
        {
            let weight: Vec<f32> = weight.iter().map(scaled).collect();
            let matrix = Matrix { values: &weight, inputs, outputs, order: Order::OutputsByInputs };
            let product = |backend: &dyn Backend, rows, weights| {
                let mut linear = backend.linear(matrix, Some(noise(4, outputs))).unwrap();
                linear.build_copy(4).unwrap();
                values(linear.forward(&cut(&x, inputs, &rows), Epilogue::Keep, weights))
            };
            check_on(&tuned(), 0.1, 14, |backend, rows| product(backend, rows, Weights::Draft));
            let [rough, exact] = [Weights::Draft, Weights::Exact]
                .map(|weights| product(&*fastest(), 0..14, weights));
            assert!(inputs == 1 || rough != exact);
        }
    }
}

#[test]
fn int8_keeps_nan_and_does_not_overflow() {
    let product = |backend: &dyn Backend, weight: &Vec<f32>, x: &[f32]| {
        let matrix =
            Matrix { values: weight, inputs: 4096, outputs: 1, order: Order::InputsByOutputs };
        let linear = backend.linear(matrix, None).unwrap();
        values(linear.forward(&tensor(x, 4096), Epilogue::Keep, Weights::Exact))[0]
    };
    let ones = vec![1.0; 4096];
    for backend in tuned_at(Precision::Int8) {
        assert_close(&[product(&*backend, &ones, &ones)], &[4096.0], 1e-5);
        assert_eq!(product(&*backend, &vec![0.0; 4096], &[0.0; 4096]), 0.0);
        for bad in [f32::NAN, f32::INFINITY] {
            let mut spoilt = ones.clone();
            spoilt[200] = bad;
            assert!(!product(&*backend, &spoilt, &ones).is_finite());
            assert!(!product(&*backend, &ones, &spoilt).is_finite());
        }
    }
}

#[test]
fn norms_with_an_offset_mean() {
    for width in [1, 5, 16, 100] {
        let x: Vec<f32> = noise(1, 20 * width).iter().map(|x| x * 3.0 + 40.0).collect();
        check(20, |backend, rows| {
            let norm = backend.layer_norm(noise(2, width), noise(3, width), 1e-5).unwrap();
            values(norm.forward(&cut(&x, width, &rows)))
        });
        check(20, |backend, rows| {
            values(backend.rms_norm(noise(2, width), 1e-5).unwrap().forward(&cut(&x, width, &rows)))
        });
    }
}

#[test]
fn a_table_embeds_and_scores() {
    let (inputs, outputs) = (24, 71);
    let (weight, x) = (noise(1, inputs * outputs), noise(2, 9 * inputs));
    let matrix = Matrix { values: &weight, inputs, outputs, order: Order::OutputsByInputs };
    let ids = [0, 70, 15, 16, 16, 31, 32, 64, 1];
    check(9, |backend, rows| {
        let table = backend.table(matrix).unwrap();
        values(table.embed(&ids[rows.clone()], Some(&cut(&x, inputs, &rows))))
    });
    check(9, |backend, rows| {
        backend.table(matrix).unwrap().logits(&cut(&x, inputs, &rows), Weights::Exact).unwrap()
    });
}

/// Attends over `rows` of a sequence, after caching its earlier rows in a pool full of NaN.
fn attend(backend: &dyn Backend, shape: KvShape, qkv: &[f32], rows: Range<usize>) -> Vec<f32> {
    attend_under(AttentionMask::Causal, backend, shape, qkv, rows)
}

fn attend_under(
    mask: AttentionMask,
    backend: &dyn Backend,
    shape: KvShape,
    qkv: &[f32],
    rows: Range<usize>,
) -> Vec<f32> {
    let width = shape.qkv_width();
    let mut pool = backend.kv_store(&uniform(shape), 5).unwrap();
    let mut pass = |positions: Range<usize>, blocks: &[u32], qkv: Tensor| {
        let mapping = SlotMapping::new(positions, blocks.to_vec());
        values(pool.begin(vec![mapping]).unwrap().attend(1, &qkv, Attention { scale: 0.4, mask }))
    };
    pass(0..80, &[0, 1, 2, 3, 4], tensor(&vec![f32::NAN; 80 * width], width));
    let blocks = [3, 0, 4];
    if rows.start > 0 {
        pass(0..rows.start, &blocks, cut(qkv, width, &(0..rows.start)));
    }
    pass(rows.clone(), &blocks, cut(qkv, width, &rows))
}

#[test]
fn attention_reads_block_tables_and_nothing_uncommitted() {
    for (heads, kv_heads, head_size) in [(3, 3, 5), (1, 1, 48), (2, 2, 64), (6, 2, 20), (4, 1, 16)]
    {
        let shape = KvShape { layers: 2, heads, kv_heads, head_size };
        let qkv: Vec<f32> = noise(1, 41 * shape.qkv_width()).iter().map(|x| x * 2.0).collect();
        check(41, |backend, rows| attend(backend, shape, &qkv, rows));
    }
}

#[test]
fn attention_in_a_sliding_window_and_in_both_directions() {
    for (heads, kv_heads, head_size) in [(1, 1, 32), (6, 2, 20)] {
        let shape = KvShape { layers: 2, heads, kv_heads, head_size };
        let qkv = noise(1, 41 * shape.qkv_width());
        for mask in [1, 7, 16, 21].map(AttentionMask::SlidingWindow) {
            check(41, |backend, rows| attend_under(mask, backend, shape, &qkv, rows));
        }
        for length in [1, 16, 41] {
            for mask in [0, 5, 16]
                .map(AttentionMask::TwoSidedWindow)
                .into_iter()
                .chain([AttentionMask::Bidirectional])
            {
                check(1, |backend, _| attend_under(mask, backend, shape, &qkv, 0..length));
            }
        }
    }
}

#[test]
fn some_queries_attend_to_a_whole_stored_text_with_a_relative_bias() {
    const LENGTH: usize = 330;
    let shape = KvShape { layers: 1, heads: 4, kv_heads: 2, head_size: 8 };
    let (width, layout) = (shape.qkv_width(), biased(shape));
    let qkv = noise(1, LENGTH * width);
    for mask in [AttentionMask::Bidirectional, AttentionMask::TwoSidedWindow(20)] {
        // The rows stand for positions around the middle, from where both ends are beyond the bias's reach.
        check(20, |backend, rows| {
            let mut pool = backend.kv_store(&layout, 21).unwrap();
            let mut pass = |positions: Range<usize>| {
                let (x, stored_later) = (cut(&qkv, width, &positions), LENGTH - positions.end);
                let mapping = SlotMapping {
                    stored_later,
                    ..SlotMapping::new(positions, (0..21).rev().collect())
                };
                values(pool.begin(vec![mapping]).unwrap().attend(
                    0,
                    &x,
                    Attention { scale: 0.4, mask },
                ))
            };
            let (whole, rows) = (pass(0..LENGTH), rows.start + 155..rows.end + 155);
            let part = pass(rows.clone());
            let expected = &whole[rows.start * shape.width()..rows.end * shape.width()];
            assert!(part.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-5));
            part
        });
    }
}

#[test]
fn each_row_gets_its_own_adapters_update_before_the_activation() {
    for (inputs, outputs) in [(37, 50), (64, 200)] {
        let (x, weight) = (noise(1, 14 * inputs), noise(2, inputs * outputs));
        let matrix = Matrix { values: &weight, inputs, outputs, order: Order::OutputsByInputs };
        let adapters: Vec<_> = (0..14).map(|row| [0, 0, 1, 2, 3].get(row % 6).copied()).collect();
        let product = |backend: &dyn Backend, rows: Range<usize>, weights, adapted: bool| {
            let mut linear = backend.linear(matrix, None).unwrap();
            for rank in [3, 0, 16, 9] {
                let (down, mut up) = (noise(rank as u64, rank * inputs), noise(5, outputs * rank));
                // As in stacked layers, the first outputs take only the last ranks.
                up.chunks_mut(rank.max(1)).take(70).for_each(|row| row[..rank / 2].fill(0.0));
                linear.add_adapter((rank > 0).then_some(LowRank { rank, down, up })).unwrap();
            }
            let adapters = if adapted { &adapters[rows.clone()] } else { &[] };
            values(linear.forward_adapted(
                &cut(&x, inputs, &rows),
                Epilogue::Gelu,
                weights,
                adapters,
            ))
        };
        check(14, |backend, rows| product(backend, rows, Weights::Exact, true));
        let [exact, rough, base] =
            [(Weights::Exact, true), (Weights::Draft, true), (Weights::Exact, false)]
                .map(|(weights, adapted)| product(&*fastest(), 0..14, weights, adapted));
        assert_close(&rough, &exact, 0.1);
        let same = exact.chunks(outputs).zip(base.chunks(outputs)).map(|(a, b)| bits(a) == bits(b));
        assert!(same.eq(adapters.iter().map(|adapter| matches!(adapter, None | Some(1)))));
    }
}

#[test]
fn a_later_nan_does_not_reach_earlier_rows() {
    let shape = KvShape { layers: 2, heads: 1, kv_heads: 1, head_size: 16 };
    let mut qkv = noise(1, 6 * 48);
    qkv[5 * 48..].fill(f32::NAN);
    for backend in tuned() {
        let out = attend(&*backend, shape, &qkv, 0..6);
        assert_eq!(bits(&out[..5 * 16]), bits(&attend(&*backend, shape, &qkv, 0..5)));
        assert!(out[5 * 16..].iter().all(|x| x.is_nan()));
    }
}

#[test]
fn two_sequences_may_not_write_one_block() {
    let shape = KvShape { layers: 1, heads: 1, kv_heads: 1, head_size: 16 };
    let mut pool = tuned()[0].kv_store(&uniform(shape), 3).unwrap();
    let place = |positions, blocks: [u32; 2]| SlotMapping::new(positions, blocks.to_vec());
    assert!(pool.begin(vec![place(16..17, [0, 1]), place(16..17, [0, 2])]).is_ok());
    assert!(pool.begin(vec![place(16..17, [0, 1]), place(16..17, [0, 1])]).is_err());
    assert!(pool.begin(vec![place(16..17, [0, 1]), place(15..17, [0, 2])]).is_err());
}

#[test]
fn a_long_context_has_fixed_bits_and_a_rough_pass_keeps_only_what_was_heeded() {
    let shape = KvShape { layers: 1, heads: 3, kv_heads: 1, head_size: 16 };
    let (width, length) = (shape.qkv_width(), 1100);
    let mut qkv = noise(1, length * width);
    // Every query leans towards the key at position 300.
    qkv.chunks_mut(width).for_each(|row| row[..48].iter_mut().for_each(|x| *x += 1.0));
    qkv[300 * width + 48..][..16].fill(2.0);
    let last_rows = |backend: &dyn Backend, split: usize| {
        let mut pool = backend.kv_store(&uniform(shape), 70).unwrap();
        let mut pass = |positions: Range<usize>, rough: bool| {
            let x = cut(&qkv, width, &positions);
            let mut pass =
                pool.begin(vec![SlotMapping::new(positions, (0..70).rev().collect())]).unwrap();
            if rough {
                pass.allow_rough();
            }
            let all = values(pass.attend(0, &x, Attention::causal(0.4)));
            all[all.len() - 48..].to_vec()
        };
        pass(0..split, false);
        [true, false].map(|rough| pass(split..length, rough))
    };
    let [_, expected] = last_rows(&*reference(), 1099);
    let [rough, exact] = last_rows(&*fastest(), 1099);
    assert_close(&exact, &expected, 1e-4);
    assert_close(&rough, &exact, 0.01);
    assert_ne!(rough, exact);
    for backend in tuned().into_iter().skip(1).step_by(3) {
        assert_eq!(bits(&last_rows(&*backend, 1090)[1]), bits(&exact), "{backend}");
    }
}

#[test]
fn calibration_makes_four_bit_drafts_closer_where_some_inputs_are_large() {
    let (inputs, outputs) = (256, 48);
    let large = |(at, x): (usize, f32)| if at % 64 == 7 { 30.0 * x } else { x };
    let x =
        tensor(&Vec::from_iter(noise(1, 20 * inputs).into_iter().enumerate().map(large)), inputs);
    let weight = noise(2, inputs * outputs);
    let matrix = Matrix { values: &weight, inputs, outputs, order: Order::OutputsByInputs };
    let [plain, calibrated] = [false, true].map(|calibrates| {
        let mut linear = fastest().linear(matrix, None).unwrap();
        if calibrates {
            linear.calibrate(&x).unwrap();
        }
        linear.build_copy(4).unwrap();
        let [rough, exact] = [Weights::Draft, Weights::Exact]
            .map(|weights| values(linear.forward(&x, Epilogue::Keep, weights)));
        rough.iter().zip(exact).map(|(a, b)| (a - b).powi(2)).sum::<f32>()
    });
    assert!(calibrated < 0.7 * plain, "{calibrated} against {plain}");
}
