//! Kernels as Candle custom operations.

use candle_core::{CpuStorage, CustomOp1, CustomOp2, Layout, Shape, Tensor};

use crate::error::Result;

/// A kernel from `[rows, widths[0]]` to `[rows, widths[1]]` as a Candle operation. The optional second
/// operand has the result's shape; when it is absent, the kernel gets an empty slice.
struct Op<F> {
    name: &'static str,
    widths: [usize; 2],
    kernel: F,
}

pub(super) fn apply(
    name: &'static str,
    x: &Tensor,
    widths: [usize; 2],
    kernel: impl Fn(&[f32]) -> Vec<f32>,
) -> Result<Tensor> {
    apply_with(name, x, None, widths, |x, _| kernel(x))
}

pub(super) fn apply_with(
    name: &'static str,
    x: &Tensor,
    second: Option<&Tensor>,
    widths: [usize; 2],
    kernel: impl Fn(&[f32], &[f32]) -> Vec<f32>,
) -> Result<Tensor> {
    let op = Op { name, widths, kernel };
    Ok(match second {
        Some(second) => x.apply_op2_no_bwd(second, &op)?,
        None => x.apply_op1_no_bwd(&op)?,
    })
}

fn operand<'a>(
    storage: &'a CpuStorage,
    layout: &Layout,
    shape: [usize; 2],
) -> candle_core::Result<&'a [f32]> {
    match layout.contiguous_offsets() {
        Some((start, end)) if layout.dims() == shape => Ok(&storage.as_slice()?[start..end]),
        _ => candle_core::bail!("expected a contiguous {shape:?} tensor, got {layout:?}"),
    }
}

impl<F: Fn(&[f32], &[f32]) -> Vec<f32>> Op<F> {
    fn run(
        &self,
        (storage, layout): (&CpuStorage, &Layout),
        second: Option<(&CpuStorage, &Layout)>,
    ) -> candle_core::Result<(CpuStorage, Shape)> {
        let (rows, _) = layout.shape().dims2()?;
        let [input, output] = self.widths.map(|width| [rows, width]);
        let x = operand(storage, layout, input)?;
        let second =
            second.map_or(Ok(&[][..]), |(storage, layout)| operand(storage, layout, output))?;
        Ok((CpuStorage::F32((self.kernel)(x, second)), Shape::from_dims(&output)))
    }
}

impl<F: Fn(&[f32], &[f32]) -> Vec<f32>> CustomOp1 for Op<F> {
    fn name(&self) -> &'static str {
        self.name
    }

    fn cpu_fwd(&self, s: &CpuStorage, l: &Layout) -> candle_core::Result<(CpuStorage, Shape)> {
        self.run((s, l), None)
    }
}

impl<F: Fn(&[f32], &[f32]) -> Vec<f32>> CustomOp2 for Op<F> {
    fn name(&self) -> &'static str {
        self.name
    }

    fn cpu_fwd(
        &self,
        s1: &CpuStorage,
        l1: &Layout,
        s2: &CpuStorage,
        l2: &Layout,
    ) -> candle_core::Result<(CpuStorage, Shape)> {
        self.run((s1, l1), Some((s2, l2)))
    }
}
