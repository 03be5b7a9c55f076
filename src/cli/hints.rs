//! Hints on stderr for the mistakes of a first run.

use std::io::{IsTerminal, stdin};
use std::path::Path;
use std::thread;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use strsim::damerau_levenshtein;
use vllm_inferencer::{DEFAULT_MODEL, Engine, ModelLoader};

use super::terminal::say;

/// A Prompt that has any of these was written in a Model's own format.
const MARKUP: [&str; 3] = ["<|", "[INST]", "<start_of_turn>"];

pub fn if_it_could_chat(engine: &Engine, prompt: &str) {
    if engine.tokenizer().chat_template().is_some()
        && !MARKUP.iter().any(|mark| prompt.contains(mark))
    {
        say(
            "hint: this Model has a chat template, and may say little or nothing unless the template is used: add --chat",
        );
    }
}

/// For a run that will not read stdin. Watches from a thread, since a pipe may stay open and silent for ever.
pub fn if_text_is_piped(remedy: &'static str) {
    let watch = move || {
        let (stdin, patience) = (stdin(), Timespec { tv_sec: 2, tv_nsec: 0 });
        let _ = poll(&mut [PollFd::new(&stdin, PollFlags::IN)], Some(&patience));
        if rustix::io::ioctl_fionread(&stdin).is_ok_and(|bytes| bytes > 0) {
            say(format_args!("hint: the text on stdin is not read: {remedy}"));
        }
    };
    if !stdin().is_terminal() {
        let _ = thread::Builder::new().name("hint".into()).spawn(watch);
    }
}

/// After a failure, suggests a similar cached id for each of the `ids` that is neither a folder nor cached.
pub fn if_mistyped(ids: &[String]) {
    let untagged = |id: &String| id.split(':').next().unwrap_or_default().to_owned();
    let cached = Vec::from_iter(ModelLoader::cached().unwrap_or_default().iter().map(untagged));
    let is_known = |id: &String| {
        cached.contains(id) || Path::new(id).exists() || id == "gpt2" || id == DEFAULT_MODEL
    };
    for id in ids.iter().map(untagged).filter(|id| !is_known(id)) {
        let distance = |known: &String| {
            let (typed, known) = (id.to_lowercase(), known.to_lowercase());
            let name = known.rsplit('/').next().unwrap_or_default();
            damerau_levenshtein(&typed, &known).min(damerau_levenshtein(&typed, name))
        };
        let nearest = cached.iter().min_by_key(|known| distance(known));
        if let Some(near) = nearest.filter(|known| distance(known) <= 2) {
            say(format_args!("hint: did you mean {near}? --list-models shows what is cached"));
        }
    }
}
