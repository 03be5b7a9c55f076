//! Multiplying activations by a function of other activations.

use super::Cpu;
use super::simd::{LANES, Simd, vectorize};
use crate::ops::GateFunction;

const GATES_PER_TASK: usize = 4096;

/// `x × function(gates)`, where each gate serves `x.len() / gates.len()` consecutive values.
pub(super) fn gated(cpu: &Cpu, x: &[f32], gates: &[f32], function: GateFunction) -> Vec<f32> {
    let (mut out, served) = (x.to_vec(), x.len() / gates.len());
    cpu.pool.for_chunks(&mut out, GATES_PER_TASK * served, |task, out| {
        let gates = gates[task * GATES_PER_TASK..].chunks(LANES);
        vectorize!(cpu.isa, |s| for (out, gates) in out.chunks_mut(LANES * served).zip(gates) {
            let factors = match function {
                GateFunction::Sigmoid => s.sigmoid(s.load_or(gates, 0.0)),
                GateFunction::Gelu => s.gelu(s.load_or(gates, 0.0)),
            };
            if served == 1 {
                s.store(s.mul(s.load_or(out, 0.0), factors), out);
                continue;
            }
            for (out, factor) in out.chunks_mut(served).zip(s.line(factors)) {
                out.iter_mut().for_each(|x| *x *= factor);
            }
        });
    });
    out
}
