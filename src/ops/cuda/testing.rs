//! A backend of any kind, with a way to get values in and out of it.

use candle_core::{Device, Tensor};

use super::gpu::Gpu;
use super::host::Host;
use super::launch::{Word, bucket};
use crate::error::Result;
use crate::ops::Backend;
use crate::ops::testing::bits;

pub(super) enum Bench {
    Cpu(Box<dyn Backend>),
    Cuda(Gpu),
}

impl Bench {
    /// A fresh backend, so that its buffers have exactly the requested size and the sanitizer sees any overrun.
    pub fn cuda(is_exact: bool) -> Self {
        Self::Cuda(Gpu::new(Device::Cpu, Box::new(Host { computes: true }), is_exact, false))
    }

    pub fn backend(&self) -> &dyn Backend {
        match self {
            Self::Cpu(backend) => &**backend,
            Self::Cuda(gpu) => gpu,
        }
    }

    pub fn put(&self, values: &[f32], width: usize) -> Tensor {
        let rows = values.len() / width;
        let Self::Cuda(gpu) = self else {
            return Tensor::from_slice(values, (rows, width), &Device::Cpu).unwrap();
        };
        let mut pass = gpu.pass();
        let ids = pass.input(&Vec::from_iter(0..rows as u32), bucket(rows));
        let (table, (x, out)) =
            (pass.input(&bits(values), values.len()), pass.output(rows, width).unwrap());
        let words = [out.into(), table, ids, Word::Plain(0), width.into()];
        pass.kernel("gather", bucket(rows), &words);
        x
    }

    pub fn get(&self, x: Result<Tensor>) -> Vec<f32> {
        match self {
            Self::Cpu(_) => x.unwrap().flatten_all().unwrap().to_vec1().unwrap(),
            Self::Cuda(gpu) => {
                bytemuck::cast_slice(&gpu.pass().read(&x.unwrap()).unwrap()).to_vec()
            }
        }
    }
}
