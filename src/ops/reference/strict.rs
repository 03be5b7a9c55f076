//! Candle's operations under CUDA's rules, on any device.
//!
//! Candle's CPU backend accepts inputs that its CUDA backend refuses or silently misreads. [`matmul`]
//! and [`index`] enforce the stricter rules everywhere, so CPU tests catch a violation.

use candle_core::Tensor;

use crate::error::{InferenceError, Result};

pub(in crate::ops) fn gather(x: &Tensor, rows: &[u32]) -> Result<Tensor> {
    Ok(x.index_select(&index(x, rows)?, 0)?)
}

/// A contiguous `u32` index into the rows of `x`, checked here: on a GPU a bad one trips an assert.
pub(super) fn index(x: &Tensor, rows: &[u32]) -> Result<Tensor> {
    check_size(rows.len())?;
    let count = x.dim(0)?;
    if let Some(row) = rows.iter().find(|&&row| row as usize >= count) {
        return Err(breach(format!("row {row} of {count} was asked for")));
    }
    Ok(Tensor::new(rows, x.device())?)
}

/// A matmul restricted to what cuBLAS takes: the last two dimensions packed or exactly transposed.
pub(super) fn matmul(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    for operand in [a, b] {
        check_size(operand.elem_count())?;
        if !operand.is_contiguous() && !operand.t()?.is_contiguous() {
            return Err(breach(format!("a matmul operand has strides {:?}", operand.stride())));
        }
    }
    let (inner, columns) = (b.dim(b.rank() - 2)?, b.dim(b.rank() - 1)?);
    check_size(a.elem_count() / inner * columns)?;
    Ok(a.matmul(b)?)
}

/// Candle's CUDA kernels index with 32 bits and cannot launch an empty grid.
pub(super) fn check_size(elements: usize) -> Result<()> {
    if elements == 0 || elements >= 1 << 31 {
        return Err(breach(format!("a tensor has {elements} elements")));
    }
    Ok(())
}

fn breach(what: String) -> InferenceError {
    InferenceError::GenerationError(format!("{what}, which the reference kernels cannot take"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_cuda_would_refuse_is_refused_on_the_cpu() {
        let x = Tensor::zeros((4, 6), candle_core::DType::F32, &candle_core::Device::Cpu).unwrap();
        assert!(matmul(&x, &x.t().unwrap()).is_ok());
        let narrowed = x.narrow(1, 0, 4).unwrap();
        assert!(matmul(&narrowed, &x).unwrap_err().to_string().contains("strides"));
        assert!(gather(&x, &[4]).unwrap_err().to_string().contains("row 4 of 4"));
        assert!(gather(&x, &[]).unwrap_err().to_string().contains("0 elements"));
        assert!(check_size(1 << 31).is_err());
    }
}
