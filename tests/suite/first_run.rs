//! Hints, and the flags that a first hour needs.

use std::fs::File;
use std::io::Write;
use std::process::Stdio;

use crate::common::hub::Hub;
use crate::common::{Run, SMOLLM2, assert_mentions, binary, run, run_with_stdin, tiny};

#[test]
fn a_model_that_could_chat_says_so_on_stderr() {
    let hints = |model, flags: &[&str]| {
        run(binary(&["-m", &tiny(model), "-p", "a"]).args(flags)).stderr.contains("add --chat")
    };
    assert_eq!(
        [hints("llama", &[]), hints("llama", &["--chat"]), hints("plain", &[])],
        [true, false, false]
    );
}

#[test]
fn piped_text_that_is_not_read_is_pointed_out() {
    let (reader, mut writer) = std::io::pipe().unwrap();
    writer.write_all(b"my notes").unwrap();
    let mut command = binary(&["-m", SMOLLM2, "--chat", "-p", "Summarise", "--max-tokens", "1"]);
    assert_mentions(&run(command.stdin(reader)).stderr, &["hint", "--prompt-file -"]);
    assert!(!run(command.stdin(Stdio::piped())).stderr.contains("hint"));
}

#[test]
fn an_instruction_and_a_document_are_joined() {
    let flags = ["-m", &tiny("plain"), "-p", "Summarise:", "--prompt-file", "-"];
    assert!(
        run_with_stdin(&mut binary(&flags), b"my\r\nnotes\n")
            .ok()
            .starts_with("Summarise:\n\nmy\nnotes")
    );
}

#[test]
fn cached_models_are_listed_and_offered_for_a_typo() {
    let hub = Hub::start("plain", &[]);
    assert_eq!(run(&mut hub.client(&["--list-models"])).ok(), "");
    run(&mut hub.client(&["--download-only"])).ok();
    let listed = format!("test/tiny\tgenerator\t103.56 kB\t{}\n", crate::common::hub::COMMIT);
    assert_eq!(run(&mut hub.client(&["--list-models"])).ok(), listed);
    let offline = |id| run(&mut hub.client(&["--offline", "-p", "a", "-m", id]));
    offline("test/tniy").fails(1, &["did you mean test/tiny?"]);
    assert!(!offline("other/model").stderr.contains("did you mean"));
}

#[test]
fn help_has_examples_and_fails_if_it_cannot_be_written() {
    assert_mentions(&run(&mut binary(&["--help"])).ok(), &["Examples:", "--output answers.xlsx"]);
    let Ok(full) = File::options().write(true).open("/dev/full") else {
        return crate::common::skip("there is no /dev/full");
    };
    for flags in [&["--help"][..], &["--version"], &["--completions", "zsh"]] {
        Run::fails(&run(binary(flags).stdout(full.try_clone().unwrap())), 1, &["cannot write"]);
    }
}
