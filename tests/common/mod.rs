//! What the integration tests share.

#![allow(dead_code, reason = "each test binary uses its own part")]

pub mod hub;
pub mod server;
pub mod tenants;

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde::Deserialize;
use tempfile::TempDir;
use vllm_inferencer::{
    Chat, Device, Engine, EngineOptions, Event, Generation, Kernels, ModelLoader, Request,
};

pub const SMOLLM2: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

/// The folder of one of the tiny checkpoints.
pub fn tiny(variant: &str) -> String {
    fixture("tiny").join(variant).display().to_string()
}

/// A copy of a tiny checkpoint, to damage.
pub fn tiny_copy(variant: &str) -> TempDir {
    let copy = tempfile::tempdir().unwrap();
    copy_folder(tiny(variant).as_ref(), copy.path());
    copy
}

pub fn copy_folder(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for file in fs::read_dir(from).unwrap().map(Result::unwrap) {
        match file.path().is_dir() {
            true => copy_folder(&file.path(), &to.join(file.file_name())),
            false => _ = fs::copy(file.path(), to.join(file.file_name())).unwrap(),
        }
    }
}

/// Sets one key of a JSON file.
pub fn set(path: &Path, key: &str, value: serde_json::Value) {
    let mut object: serde_json::Value = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    object[key] = value;
    fs::write(path, object.to_string()).unwrap();
}

/// A tiny Model with a long context, and with this template, or that of the fixtures, or else a plain one. Its
/// Token 300 is `<tool_call>`.
pub fn tiny_for_chat(template: Option<&str>) -> TempDir {
    let folder = tiny_copy("qwen2");
    set(&folder.path().join("config.json"), "max_position_embeddings", 4096.into());
    let opener = serde_json::json!([{"id": 300, "content": "<tool_call>", "special": true, "normalized": false, "single_word": false, "lstrip": false, "rstrip": false}]);
    set(&folder.path().join("tokenizer.json"), "added_tokens", opener);
    let plain = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}";
    let source = template.map_or(plain.into(), |name| match name.ends_with(".jinja") {
        true => fs::read_to_string(fixture("templates").join(name)).unwrap(),
        false => name.to_owned(),
    });
    fs::write(folder.path().join("chat_template.jinja"), source).unwrap();
    folder
}

/// The `body` with these `fields` in place of its own.
pub fn with(body: &serde_json::Value, fields: serde_json::Value) -> serde_json::Value {
    let mut body = body.clone();
    body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    body
}

/// Rewrites the tensors of the single-file checkpoint in `folder`.
pub fn edit_weights(
    folder: &Path,
    edit: impl FnOnce(&mut std::collections::HashMap<String, candle_core::Tensor>),
) {
    let path = folder.join("model.safetensors");
    let mut tensors = candle_core::safetensors::load(&path, &candle_core::Device::Cpu).unwrap();
    edit(&mut tensors);
    candle_core::safetensors::save(&tensors, &path).unwrap();
}

/// A tiny checkpoint whose logits are NaN from position 8 on.
pub fn tiny_with_nan() -> TempDir {
    let folder = tiny_copy("plain");
    edit_weights(folder.path(), |tensors| {
        let positions = tensors.get_mut("transformer.wpe.weight").unwrap();
        let nan = (positions.narrow(0, 0, 1).unwrap() * f64::NAN).unwrap();
        positions.slice_set(&nan, 0, 8).unwrap();
    });
    folder
}

/// One Generation by transformers.
#[derive(Deserialize)]
pub struct Case {
    /// What `prompt` was rendered from, if it is a chat.
    #[serde(default)]
    pub messages: Vec<serde_json::Value>,
    pub prompt: String,
    pub max_tokens: usize,
    pub prompt_ids: Vec<u32>,
    pub token_ids: Vec<u32>,
    pub logprobs: Vec<f32>,
    pub completion: String,
    pub finish_reason: String,
}

pub fn records(file: &str) -> Vec<serde_json::Value> {
    let text = fs::read_to_string(fixture(file)).unwrap();
    assert!(!text.is_empty());
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

pub fn cases(file: &str) -> Vec<Case> {
    records(file).into_iter().map(|record| serde_json::from_value(record).unwrap()).collect()
}

pub fn engine(model: &str, kernels: Kernels, set: impl FnOnce(&mut EngineOptions)) -> Engine {
    let model = ModelLoader::new(model).device(Device::Cpu).kernels(kernels).load().unwrap();
    let mut options = EngineOptions::default();
    set(&mut options);
    Engine::start(model, options).unwrap()
}

impl Case {
    pub fn request(&self) -> Request {
        let add = |chat: Chat, message: &serde_json::Value| {
            chat.message(message["role"].as_str().unwrap(), message["content"].as_str().unwrap())
        };
        let request = match self.messages[..] {
            [] => Request::new(&self.prompt),
            _ => Request::new(self.messages.iter().fold(Chat::new(), add)),
        };
        request.max_tokens(self.max_tokens)
    }

    /// Asserts that `engine` gives this case's Tokens, text (whole and in pieces) and logprobs.
    pub fn check(&self, engine: &Engine, logprobs: bool) {
        Self::check_together(std::slice::from_ref(self), engine, logprobs);
    }

    /// Like `check` for each case, in one batch.
    pub fn check_together(cases: &[Self], engine: &Engine, logprobs: bool) {
        let submit = |case: &Self| {
            engine.prepare(case.request().logprobs(logprobs), 1).unwrap().start().unwrap()
        };
        let generations: Vec<_> = cases.iter().map(submit).collect();
        for (case, generation) in cases.iter().zip(generations) {
            case.compare(generation, logprobs);
        }
    }

    fn compare(&self, generation: Generation, logprobs: bool) {
        let prompt = &self.prompt;
        let (mut pieces, mut last) = (String::new(), None);
        for event in generation {
            match event.unwrap().1 {
                Event::Part(_) => {}
                Event::Text { text, .. } => pieces.push_str(&text),
                Event::Done(response) => last = Some(response),
                event => panic!("unexpected {event:?}"),
            }
        }
        let response = last.unwrap();
        assert_eq!(response.token_ids, self.token_ids, "{prompt:.60}");
        assert_eq!(response.tokens_generated, self.token_ids.len());
        assert_eq!(response.prompt_tokens, self.prompt_ids.len());
        assert_eq!(response.completion, self.completion);
        assert_eq!(pieces, self.completion);
        assert_eq!(response.text, format!("{prompt}{pieces}"));
        assert_eq!(serde_json::json!(response.finish_reason), self.finish_reason);
        assert_eq!(
            response.logprobs.as_ref().map(Vec::len),
            logprobs.then_some(self.logprobs.len())
        );
        for (ours, theirs) in response.logprobs.iter().flatten().zip(&self.logprobs) {
            assert!((ours - theirs).abs() < 1e-3, "{ours} is not {theirs} for {prompt:.60}");
        }
    }
}

pub const BINARY: &str = env!("CARGO_BIN_EXE_vllm_inferencer");

/// The binary with `args`, and none of the caller's own `INFERENCER_` settings. The variable `BINARY` may name
/// another build, with an emulator and its flags before the path.
pub fn binary(args: &[&str]) -> Command {
    let other = std::env::var("BINARY").unwrap_or_default();
    let mut words = other.split_whitespace();
    let mut command = Command::new(words.next().unwrap_or(BINARY));
    command.args(words);
    for (name, _) in std::env::vars().filter(|(name, _)| name.starts_with("INFERENCER_")) {
        command.env_remove(name);
    }
    command.args(args).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

#[derive(Debug)]
pub struct Run {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl From<std::process::Output> for Run {
    fn from(output: std::process::Output) -> Self {
        let text = |bytes| String::from_utf8(bytes).unwrap();
        let (stdout, stderr) = (text(output.stdout), text(output.stderr));
        assert_ne!(output.status.code(), Some(101), "it panicked: {stderr}");
        Self { code: output.status.code(), stdout, stderr }
    }
}

pub fn run(command: &mut Command) -> Run {
    command.output().unwrap().into()
}

pub fn run_with_stdin(command: &mut Command, input: &[u8]) -> Run {
    let mut child = command.stdin(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(input).unwrap();
    child.wait_with_output().unwrap().into()
}

impl Run {
    /// Asserts success and returns stdout.
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.code, Some(0), "{self:?}");
        self.stdout
    }

    /// Asserts an exit with `code` and a message that has all the `words`.
    #[track_caller]
    pub fn fails(&self, code: i32, words: &[&str]) {
        assert_eq!(self.code, Some(code), "{self:?}");
        assert_mentions(&self.stderr, words);
    }
}

#[track_caller]
pub fn assert_mentions(message: &str, words: &[&str]) {
    for word in words {
        assert!(message.contains(word), "no \"{word}\" in: {message}");
    }
}

/// Says that a test did not run, past the test harness's capture of output.
pub fn skip(reason: &str) {
    std::io::stderr().write_all(format!("\nWARNING: SKIPPED: {reason}\n").as_bytes()).unwrap();
}
