//! What the flags of both front ends have in common.

use std::time::Duration;

use vllm_inferencer::Remedy;

/// A remedy as users of the CLI and of the HTTP Server know it.
pub fn flag_for(remedy: Remedy) -> &'static str {
    match remedy {
        Remedy::AdapterOption => "--lora",
        Remedy::CpuDevice => "--device cpu",
        Remedy::DeviceOption => "--device",
        Remedy::DownloadOnly => "--download-only",
        Remedy::ExactKernels => "--kernels exact",
        Remedy::KernelsOption => "--kernels",
        Remedy::KvCacheMb => "--kv-cache-mb",
        Remedy::MainRevision => "add --revision main",
        Remedy::MaxBatch => "--max-batch",
        Remedy::MaxQueue => "--max-queue",
        Remedy::MaxTokensLimit => "--max-tokens-limit",
        Remedy::ModelOption => "--model",
        Remedy::Offline => "--offline",
        Remedy::PlainPrompt => "a plain Prompt, with /v1/completions or without --chat",
        Remedy::QueueTimeout => "--queue-timeout",
        Remedy::ReferenceKernels => "--kernels reference",
        Remedy::RevisionOption => "--revision",
        Remedy::RunAsEncoder => {
            "serve it, or use --embed for an embedder and --classify for a classifier"
        }
        Remedy::ThreadCount => "--threads",
        Remedy::Truncate => "\"truncate\": true, or --truncate",
    }
}

/// Parses a time limit.
pub fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.001..=86_400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("expected seconds, from 0.001 to 86400")
}
