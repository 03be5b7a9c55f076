//! What the flags of both front ends have in common.

use std::time::Duration;

/// The library's names for its options, and ours.
const FLAGS: &[(&str, &str)] = &[
    ("set ModelLoader::revision to main", "add --revision main"),
    ("EngineOptions::kv_cache_mb", "--kv-cache-mb"),
    ("EngineOptions::max_batch", "--max-batch"),
    ("EngineOptions::max_queue", "--max-queue"),
    ("EngineOptions::max_tokens_limit", "--max-tokens-limit"),
    ("EngineOptions::queue_timeout", "--queue-timeout"),
    ("EncoderOptions::max_batch", "--max-batch"),
    ("EncoderOptions::max_queue", "--max-queue"),
    ("EncoderOptions::queue_timeout", "--queue-timeout"),
    ("EncodeRequest::truncate", "\"truncate\": true, or --truncate"),
    ("use ModelLoader::load_encoder", "serve it, or for an embedder use --embed"),
    ("ModelLoader::adapter", "--lora"),
    ("ModelLoader::device", "--device"),
    ("ModelLoader::download", "--download-only"),
    ("ModelLoader::kernels", "--kernels"),
    ("ModelLoader::new", "--model"),
    ("ModelLoader::offline", "--offline"),
    ("ModelLoader::revision", "--revision"),
    ("ModelLoader::threads", "--threads"),
    ("Device::Cpu", "--device cpu"),
    ("Kernels::Exact", "--kernels exact"),
    ("Kernels::Reference", "--kernels reference"),
    ("a Prompt::Text", "a plain Prompt, with /v1/completions or without --chat"),
];

/// One of the library's messages, with a flag for each option that it names as a word of its own.
pub fn with_flags(message: impl ToString) -> String {
    let forms = FLAGS.iter().flat_map(|names| [(' ', names), ('(', names)]);
    forms.fold(message.to_string(), |message, (before, (name, flag))| {
        message.replace(&format!("{before}{name}"), &format!("{before}{flag}"))
    })
}

/// Parses a time limit.
pub fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.001..=86_400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("expected seconds, from 0.001 to 86400")
}
