//! The library names its own options, and the front ends name their flags.

use std::fs;
use std::path::Path;

use vllm_inferencer::{EngineOptions, Request};

use crate::common::server::Server;
use crate::common::{assert_mentions, binary, run, tiny};

/// The lines of code in `path`, a file or a folder, without comments and tests.
fn code(path: &Path) -> Vec<String> {
    match fs::read_dir(path) {
        Ok(folder) => folder.flat_map(|entry| code(&entry.unwrap().path())).collect(),
        Err(_) if path.extension() != Some("rs".as_ref()) || path.ends_with("tests.rs") => {
            Vec::new()
        }
        Err(_) => {
            let text = fs::read_to_string(path).unwrap();
            let lines = text.split("#[cfg(test)]\nmod tests {").next().unwrap().lines();
            lines.filter(|line| !line.trim().starts_with("//")).map(str::to_owned).collect()
        }
    }
}

#[test]
fn the_library_names_no_flag_and_each_option_that_it_names_has_one() {
    let src = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let table = fs::read_to_string(src.join("api/flags.rs")).unwrap();
    let help = run(&mut binary(&["--help"])).ok();
    let is_word = |c: char| c.is_alphanumeric() || "-_:".contains(c);
    let flags: Vec<_> = help.split(|c| !is_word(c)).filter(|word| word.starts_with("--")).collect();
    let library = ["error.rs", "generate", "generate.rs", "model", "model.rs", "ops", "ops.rs"];
    let lines: Vec<_> = library.iter().flat_map(|part| code(&src.join(part))).collect();
    assert!(flags.len() > 30 && lines.len() > 5000);
    for word in lines.iter().flat_map(|line| line.split(|c| !is_word(c))) {
        let word = word.trim_end_matches(':');
        assert!(!flags.contains(&word), "the library names {word}");
        if word.starts_with("EngineOptions::") || word.starts_with("ModelLoader::") {
            assert!(word.ends_with("::default") || table.contains(word), "{word} has no flag");
        }
    }
}

#[test]
fn each_front_end_names_the_flag() {
    let request = Request::new("a").max_tokens(600);
    let error = request.check_without_model(&EngineOptions::default()).unwrap_err();
    assert_mentions(&error.to_string(), &["(EngineOptions::max_tokens_limit)"]);
    for format in ["text", "json"] {
        let flags = ["--model", &tiny("plain"), "--prompt", "a", "--max-tokens", "600"];
        run(binary(&flags).args(["--log-format", format])).fails(2, &["(--max-tokens-limit)"]);
    }
    let reply = Server::tiny(&[]).generate(&serde_json::json!({"prompt": "a", "max_tokens": 600}));
    reply.fails(400, Some("max_tokens"), &["(--max-tokens-limit)"]);
}

#[test]
fn what_a_message_quotes_is_left_as_it_is() {
    let (server, name) = (Server::tiny(&[]), "Device::Cpu");
    server.generate(&serde_json::json!({"prompt": "a", name: 1})).fails(400, Some(name), &[name]);
    let reply = server.generate(&serde_json::json!({"prompt": "a", "max_tokens": name}));
    reply.fails(400, Some("max_tokens"), &[name]);
    run(&mut binary(&["--model", "./Device::Cpu", "--prompt", "a"])).fails(2, &[name]);
}
