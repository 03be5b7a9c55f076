//! The screen against the whole head.

use std::cell::Cell;

use proptest::prelude::*;

use super::*;
use crate::ops::cpu::{Isa, argmax};
use crate::ops::testing::{noise, seeded};
use crate::ops::{Matrix, Order};

#[derive(Clone, Debug)]
struct Case {
    seed: u64,
    width: usize,
    tokens: usize,
    /// Powers of ten that the weights and the hidden states are scaled by.
    scales: (i32, i32),
    /// Huge dimensions of the hidden states, and whether the samples show them.
    outliers: Vec<(usize, f32, bool)>,
    /// Huge single weights.
    spikes: Vec<(usize, f32)>,
    /// `(token, d)`: the Token gets the weights of the first row's winner, times `1 + d`.
    rivals: Vec<(usize, f32)>,
}

fn case() -> impl Strategy<Value = Case> {
    let scale = || prop_oneof![6 => Just(0), 1 => -25..16];
    let outlier = (0..999_usize, -1e5..1e5_f32, proptest::bool::weighted(0.8));
    let outliers = proptest::collection::vec(outlier, 0..5);
    let spikes = proptest::collection::vec((0..999_999_usize, -1e3..1e3_f32), 0..4);
    let nudge = prop_oneof![Just(0.0), -3e-7..3e-7_f32, -1e-3..1e-3_f32];
    let rivals = proptest::collection::vec((0..999_usize, nudge), 0..8);
    (any::<u64>(), 1..300_usize, 1..400_usize, (scale(), scale()), outliers, spikes, rivals)
        .prop_map(|(seed, width, tokens, scales, outliers, spikes, rivals)| Case {
            seed,
            width,
            tokens,
            scales,
            outliers,
            spikes,
            rivals,
        })
}

fn panels(cpu: &Cpu, weights: &Vec<f32>, width: usize) -> Panels {
    let outputs = weights.len() / width;
    let matrix = Matrix { values: weights, inputs: width, outputs, order: Order::OutputsByInputs };
    Panels::load(&cpu.pool, matrix).unwrap()
}

/// The head, three hidden states and the samples.
fn build(cpu: &Cpu, case: &Case) -> (Panels, Vec<f32>, Vec<f32>) {
    let Case { seed, width, tokens, .. } = *case;
    let scaled = |seed, count, power| {
        noise(seed, count).iter().map(|x| x * 10_f32.powi(power)).collect::<Vec<_>>()
    };
    let mut weights = scaled(seed, tokens * width, case.scales.0);
    let (mut x, mut samples) = (scaled(!seed, 3 * width, case.scales.1), noise(1, width));
    for &(input, factor, sampled) in &case.outliers {
        x.iter_mut().skip(input % width).step_by(width).for_each(|x| *x *= factor);
        samples[input % width] *= if sampled { factor } else { 1.0 };
    }
    case.spikes.iter().for_each(|&(at, factor)| weights[at % (tokens * width)] *= factor);

    let first = panels(cpu, &weights, width).multiply(cpu, &x[..width], Finish::default());
    let winner = weights[argmax(&first).unwrap_or(0) as usize * width..][..width].to_vec();
    for &(token, nudge) in &case.rivals {
        let nudged =
            winner.iter().zip(noise(token as u64, width)).map(|(w, by)| w * (1.0 + nudge * by));
        weights.splice(token % tokens * width..(token % tokens + 1) * width, nudged);
    }
    (panels(cpu, &weights, width), x, samples)
}

#[test]
fn the_bound_holds_and_the_winner_is_the_whole_heads() {
    for isa in Isa::available() {
        let cpu = Cpu::new(isa, 2).unwrap();
        let decided = Cell::new(0);
        proptest!(seeded(1500), |(case in case())| {
            let (head, x, samples) = build(&cpu, &case);
            let screen = Screen::new(&cpu, &head, &samples).unwrap();
            let logits = head.multiply(&cpu, &x, Finish::default());
            let estimates = screen.estimates(&cpu, &x);
            for (at, (logit, estimate)) in logits.iter().zip(estimates).enumerate() {
                let (row, token) = (at / case.tokens, at % case.tokens);
                if let Some([by_error, by_size]) = screen.factors(&x[row * case.width..][..case.width]) {
                    let [error, size] = screen.sizes[token / LANES].map(|line| line[token % LANES]);
                    prop_assert!((logit - estimate).abs() <= error * by_error + size * by_size + UNDERFLOW);
                }
            }
            if let Some(winners) = screen.argmax(&cpu, &x, &head, &[]) {
                let expected: Option<Vec<u32>> = logits.chunks(case.tokens).map(argmax).collect();
                prop_assert_eq!(Some(winners), expected);
                decided.set(decided.get() + 1);
            }
            let mask = TokenMask::of(case.tokens, |id| id == 0 || (case.seed >> (id % 61)) % 4 == 0);
            if let Some(winners) = screen.argmax(&cpu, &x, &head, &[None, Some(&mask)]) {
                let mut second = logits[case.tokens..][..case.tokens].to_vec();
                mask.apply(&mut second);
                prop_assert_eq!(Some(winners[1]), argmax(&second));
            }
        });
        assert!(decided.get() > 1200, "the screen decided only {} cases", decided.get());
    }
}

/// Random errors mostly cancel, and would pass a far too small bound. Here all errors have one sign.
#[test]
fn a_winner_whose_every_weight_rounds_against_it_is_still_found() {
    let (cpu, width) = (Cpu::new(Isa::detect(), 1).unwrap(), 128);
    let token =
        |weight: f32| (0..width).map(move |input| if input == 127 { 127.0 } else { weight });
    // The last Token rounds down to 10 throughout. The first has 11 in half its places.
    let first = token(10.0)
        .enumerate()
        .map(|(input, weight)| weight + f32::from((73..127).contains(&input)));
    let weights = first.chain((0..30).flat_map(|_| token(0.0))).chain(token(10.49)).collect();
    let head = panels(&cpu, &weights, width);
    let x: Vec<f32> = (0..width).map(|input| f32::from(input >= EXACT_INPUTS)).collect();
    let screen = Screen::new(&cpu, &head, &x.iter().map(|x| 1.0 - x).collect::<Vec<_>>()).unwrap();
    assert_eq!(argmax(&screen.estimates(&cpu, &x)), Some(0));
    assert_eq!(screen.argmax(&cpu, &x, &head, &[]), Some(vec![31]));
}

#[test]
fn the_exact_dimensions_are_the_largest_in_the_samples() {
    let cpu = Cpu::new(Isa::detect(), 1).unwrap();
    let mut samples = noise(1, 2 * 100);
    (samples[7], samples[100 + 93]) = (-50.0, 40.0);
    let screen = Screen::new(&cpu, &panels(&cpu, &noise(2, 100 * 40), 100), &samples).unwrap();
    assert_eq!(screen.exact_inputs[..2], [7, 93]);
}

#[test]
fn what_is_not_finite_is_left_to_the_whole_head() {
    let cpu = Cpu::new(Isa::detect(), 1).unwrap();
    for bad in [f32::NAN, -f32::NAN, f32::INFINITY, f32::MAX] {
        for (input, in_weights) in [(0, true), (39, true), (0, false), (39, false)] {
            let (mut weights, mut x) = (noise(1, 40 * 50), noise(2, 40));
            (if in_weights { &mut weights[40 * 33..] } else { &mut x[..] })[input] = bad;
            let head = panels(&cpu, &weights, 40);
            let screen = Screen::new(&cpu, &head, &[1.0; 40]).unwrap();
            assert_eq!(screen.argmax(&cpu, &x, &head, &[]), None);
        }
    }
}

#[test]
fn the_four_bit_screen_nearly_always_finds_the_winner_with_the_same_bits_everywhere() {
    let (width, tokens) = (133, 500);
    let (weights, x) = (noise(1, width * tokens), noise(2, 200 * width));
    let mut first = None;
    for isa in Isa::available() {
        let cpu = Cpu::new(isa, 2).unwrap();
        let head = panels(&cpu, &weights, width);
        let coarse = Screen::new(&cpu, &head, &x).unwrap().coarser(&cpu, &head).unwrap();
        let estimates = coarse.estimates(&cpu, &x);
        assert!(*first.get_or_insert_with(|| estimates.clone()) == estimates);

        let logits = head.multiply(&cpu, &x, Finish::default());
        let winners = coarse.likely_argmax(&cpu, &x, &head, &[]).unwrap();
        let right =
            logits.chunks(tokens).zip(winners).filter(|(row, winner)| argmax(row) == Some(*winner));
        assert!(right.count() >= 198);

        let drafted = coarse.draft_logits(&cpu, &x, &head);
        let is_true = |(row, drafted): &(&[f32], &[f32])| {
            argmax(row).is_some_and(|best| row[best as usize] == drafted[best as usize])
        };
        assert!(logits.chunks(tokens).zip(drafted.chunks(tokens)).filter(is_true).count() >= 198);
        assert_ne!(drafted, logits);
    }
}
