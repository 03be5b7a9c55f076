use std::sync::atomic::Ordering::Relaxed;

use rand::{RngCore, SeedableRng};

use super::Blocks;
use crate::ops::cpu::integer::WITHOUT_VNNI;
use crate::ops::cpu::matmul::{Finish, Multiply};
use crate::ops::cpu::panels::Panels;
use crate::ops::cpu::rounding::Rounding;
use crate::ops::cpu::stack::Stack;
use crate::ops::cpu::{Cpu, Isa};
use crate::ops::testing::{BlockRows, bits, noise};
use crate::ops::{Matrix, Order, Quantization, Stored};

const OUTPUTS: usize = 37;

/// Rows of random bytes, which have every level and scale that a file can have. In the first two rows all
/// levels are the lowest or the highest, where a narrow sum would overflow first.
fn random_rows(
    kind: Quantization,
    inputs: usize,
    count: usize,
) -> Vec<(Option<Quantization>, Vec<u8>)> {
    let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(inputs as u64);
    let (extremes, halves): ([u8; 2], &[usize]) = match kind {
        Quantization::Q8_0 => ([0x80, 0x7f], &[0]),
        Quantization::Q4_0 | Quantization::Q5_0 => ([0, 255], &[0]),
        Quantization::Q6_K => ([0, 255], &[208]),
        _ => ([0, 255], &[0, 2]),
    };
    let row = |index: usize| {
        let mut bytes = vec![0; kind.bytes(inputs)];
        match extremes.get(index) {
            Some(&byte) => bytes.fill(byte),
            None => random.fill_bytes(&mut bytes),
        }
        for unit in bytes.chunks_mut(kind.bytes(kind.unit())) {
            for &at in halves {
                // A small F16 value of either sign, sometimes subnormal.
                let half = random.next_u32() as u16 & 0x8fff;
                unit[at..at + 2].copy_from_slice(&half.to_le_bytes());
            }
        }
        (Some(kind), bytes)
    };
    (0..count).map(row).collect()
}

fn load(cpu: &Cpu, stored: &BlockRows) -> Stack {
    let (inputs, outputs) = (stored.inputs, stored.rows.len());
    let matrix = Matrix { values: stored, inputs, outputs, order: Order::OutputsByInputs };
    Stack::load(cpu, matrix).unwrap().unwrap()
}

fn widened(stored: &BlockRows) -> Vec<f32> {
    let mut weights = vec![0.0; stored.inputs * stored.rows.len()];
    stored.read(0, &mut weights).unwrap();
    weights
}

/// Each type alone, with a short last group where the type allows one, and then all types in one matrix.
fn matrices() -> Vec<BlockRows> {
    let alone = Quantization::ALL.map(|kind| {
        let inputs = if kind.unit() == 32 { 352 } else { 512 };
        BlockRows { inputs, rows: random_rows(kind, inputs, OUTPUTS) }
    });
    let mut rows =
        Vec::from_iter(Quantization::ALL.iter().flat_map(|&kind| random_rows(kind, 256, 5)));
    rows.insert(10, (None, bytemuck::cast_slice(&noise(1, 256)).to_vec()));
    alone.into_iter().chain([BlockRows { inputs: 256, rows }]).collect()
}

/// Rows that 8 bits hold exactly. The first two are all at the ends of the range.
fn activations(rows: usize, inputs: usize) -> Vec<f32> {
    let value = |(at, noise): (usize, f32)| {
        let level = match at / inputs {
            0 => 127.0,
            1 => -127.0,
            _ if at % 32 == 5 => 127.0,
            _ => (noise * 127.0).round(),
        };
        level / f32::from(1_u8 << (at / 32 % 5))
    };
    noise(2, rows * inputs).into_iter().enumerate().map(value).collect()
}

#[test]
fn repacking_keeps_every_weight() {
    for (stored, isa) in
        matrices().iter().flat_map(|stored| Isa::available().map(move |isa| (stored, isa)))
    {
        let (cpu, mut weights) = (Cpu::new(isa, 2).unwrap(), Vec::new());
        let stack = load(&cpu, stored);
        (0..stored.rows.len()).for_each(|row| stack.extend_with_output(&cpu, row, &mut weights));
        assert!(weights == widened(stored), "{:?} on {}", stored.rows[0].0, isa.name());
    }
}

#[test]
fn a_product_is_that_of_the_widened_weights() {
    let cpu = Cpu::new(Isa::detect(), 2).unwrap();
    for stored in matrices() {
        let (weights, x, inputs) = (widened(&stored), activations(7, stored.inputs), stored.inputs);
        let bias = noise(3, stored.rows.len());
        let finish = Finish { bias: Some(&bias), ..Finish::default() };
        let mut actual = load(&cpu, &stored).multiply(&cpu, &x, finish).into_iter();
        for x in x.chunks(inputs) {
            for (weights, &bias) in weights.chunks(inputs).zip(&bias) {
                let terms = x.iter().zip(weights).map(|(&x, &w)| f64::from(x) * f64::from(w));
                let (sum, size) = (terms.clone().sum::<f64>(), terms.map(f64::abs).sum::<f64>());
                let error = (f64::from(actual.next().unwrap()) - sum - f64::from(bias)).abs();
                assert!(error <= 1e-6 * (size + 1.0), "{:?} is off by {error}", stored.rows[0].0);
            }
        }
    }
}

#[test]
fn a_row_has_the_same_bits_in_any_batch_and_on_any_cpu() {
    for stored in matrices() {
        let (inputs, outputs) = (stored.inputs, stored.rows.len());
        let x = [activations(2, inputs), noise(4, 11 * inputs)].concat();
        let portable = Cpu::new(Isa::Portable, 1).unwrap();
        let expected = bits(&load(&portable, &stored).multiply(&portable, &x, Finish::default()));
        for (isa, without_vnni) in
            Isa::available().skip(1).flat_map(|isa| [(isa, true), (isa, false)])
        {
            WITHOUT_VNNI.store(without_vnni, Relaxed);
            let cpu = Cpu::new(isa, 3).unwrap();
            let stack = load(&cpu, &stored);
            for rows in 1..=13 {
                let actual = stack.multiply(&cpu, &x[..rows * inputs], Finish::default());
                assert!(
                    bits(&actual) == expected[..rows * outputs],
                    "{:?}, {rows} rows on {}",
                    stored.rows[0].0,
                    isa.name()
                );
            }
        }
    }
}

#[test]
fn an_activation_that_is_not_finite_spoils_only_its_own_row() {
    let (cpu, stored) = (Cpu::new(Isa::detect(), 2).unwrap(), &matrices()[0]);
    for bad in [f32::NAN, f32::INFINITY] {
        let mut x = noise(5, 2 * stored.inputs);
        x[40] = bad;
        let y = load(&cpu, stored).multiply(&cpu, &x, Finish::default());
        assert!(
            y[..OUTPUTS].iter().all(|y| !y.is_finite())
                && y[OUTPUTS..].iter().all(|y| y.is_finite())
        );
    }
}

#[test]
fn draft_weights_are_within_a_step_and_know_their_errors() {
    // Neither a whole number of groups, nor of blocks.
    let (inputs, weights) = (300, noise(6, 300 * OUTPUTS));
    for (isa, scale) in Isa::available().flat_map(|isa| [(isa, 1.0), (isa, 0.01)]) {
        let (cpu, weights) =
            (Cpu::new(isa, 2).unwrap(), Vec::from_iter(weights.iter().map(|w| w * scale)));
        let rows = weights.chunks(inputs).map(|row| (None, bytemuck::cast_slice(row).to_vec()));
        let values = &BlockRows { inputs, rows: rows.collect() };
        let matrix = Matrix { values, inputs, outputs: OUTPUTS, order: Order::OutputsByInputs };
        let (blocks, squares) =
            Blocks::new(&cpu, &Panels::load(&cpu.pool, matrix).unwrap(), &[]).unwrap();
        let x = activations(1, inputs);
        let products = blocks.multiply(&cpu, &x, Finish::default());
        for (output, exact) in weights.chunks(inputs).enumerate() {
            let mut rounded = Vec::new();
            blocks.extend_with_output(&cpu, output, &mut rounded);
            let errors = rounded.iter().zip(exact).map(|(a, b)| (a - b).abs());
            // A step is about 0.125.
            assert!(errors.clone().all(|error| error < 0.125 * scale));
            assert!(errors.clone().sum::<f32>() < 0.035 * scale * inputs as f32);
            let known = squares[output / 16].errors[output % 16];
            assert!((errors.map(|error| error * error).sum::<f32>() / known - 1.0).abs() < 0.05);
            let product: f32 = rounded.iter().zip(&x).map(|(w, x)| w * x).sum();
            assert!((products[output] - product).abs() < 0.01 * scale);
        }
    }
}
