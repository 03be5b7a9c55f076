//! Compiles our CUDA kernels to PTX, in the CUDA build only.

use std::env;
use std::path::Path;
use std::process::Command;

const SOURCES: &str = "src/ops/cuda";

/// The lowest compute capability among this machine's GPUs.
fn installed_capability() -> Option<String> {
    let query = ["--query-gpu=compute_cap", "--format=csv,noheader"];
    let said = String::from_utf8(Command::new("nvidia-smi").args(query).output().ok()?.stdout);
    let each = |line: &str| line.trim().replace('.', "").parse::<u32>().ok();
    Some(said.ok()?.lines().filter_map(each).min()?.to_string())
}

fn main() {
    println!("cargo::rerun-if-changed={SOURCES}");
    println!("cargo::rerun-if-env-changed=CUDA_COMPUTE_CAP");
    if env::var_os("CARGO_FEATURE_CUDA").is_none() {
        return;
    }
    // The driver compiles PTX for any later GPU, and 7.5 is the oldest that CUDA 13 knows.
    let capability = env::var("CUDA_COMPUTE_CAP").ok().or_else(installed_capability);
    let capability = capability.unwrap_or("75".into()).replace("sm_", "").replace('.', "");
    // Left to itself, nvcc fuses a product with a sum, which the CPU does only where it is told to.
    for (name, contracts) in [("kernels", true), ("exact", false)] {
        let source = format!("{SOURCES}/{name}.cu");
        let ptx =
            Path::new(&env::var_os("OUT_DIR").unwrap_or_default()).join(format!("{name}.ptx"));
        let mut nvcc = Command::new("nvcc");
        nvcc.args(["--ptx", "--std=c++17", &format!("--fmad={contracts}"), &source]);
        nvcc.arg(format!("--gpu-architecture=compute_{capability}"));
        match nvcc.arg("-o").arg(ptx).status() {
            Ok(status) if status.success() => {}
            Ok(_) => println!("cargo::error=nvcc could not compile {source}"),
            Err(error) => println!("cargo::error=cannot run nvcc ({error}): put it on the PATH"),
        }
    }
}
