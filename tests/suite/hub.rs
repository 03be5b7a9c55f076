//! Downloads and the cache, against a mock Hub on loopback.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Command;

use crate::common::hub::{Fault, Hub, Style, closed_endpoint};
use crate::common::server::until;
use crate::common::{Run, assert_mentions, cases, run, tiny, tiny_copy};

const GENERATE: [&str; 4] = ["--prompt", "Once upon a time", "--max-tokens", "40"];
const WEIGHT_DOWNLOADS: [&str; 2] = ["GET", "/model.safetensors "];

#[track_caller]
fn assert_right(run: Run, variant: &str) {
    let case = &cases(&format!("tiny/{variant}.jsonl"))[0];
    assert_eq!(run.ok(), format!("{}{}\n", case.prompt, case.completion));
}

fn impatient(hub: &Hub) -> Command {
    let mut command = hub.client(&GENERATE);
    command.env("HF_HUB_DOWNLOAD_TIMEOUT", "1");
    command
}

#[test]
fn a_model_is_downloaded_once_and_then_needs_no_network() {
    for variant in ["plain", "bf16_sharded"] {
        let hub = Hub::start(variant, &[]);
        let first = run(&mut hub.client(&GENERATE));
        assert_mentions(&first.stderr, &["downloading tokenizer.json"]);
        assert_right(first, variant);
        assert_eq!(hub.requests(&["/resolve/main/"]), hub.requests(&["/config.json"]));

        let asked = hub.requests(&[]);
        assert_right(run(&mut hub.client(&GENERATE)), variant);
        assert_right(run(hub.client(&GENERATE).arg("--offline")), variant);
        assert_eq!(hub.requests(&[]), asked);
    }
}

#[test]
fn a_warm_cache_is_not_written_to() {
    let hub = Hub::start("plain", &[]);
    let folder = run(&mut hub.client(&["--download-only"])).ok();
    assert_eq!(folder.trim(), hub.snapshot().to_str().unwrap());
    // Permissions would not stop root, so look for any change instead.
    let listing =
        || run(Command::new("ls").args(["-lRA", "--full-time"]).arg(hub.home.path())).ok();
    let before = listing();
    assert_right(run(&mut hub.client(&GENERATE)), "plain");
    assert_eq!(listing(), before);
}

#[test]
fn a_passing_fault_is_retried() {
    for fault in [Fault::Cut, Fault::Page(200), Fault::Page(502), Fault::Stall] {
        let hub = Hub::start("plain", &[fault]);
        assert_right(run(&mut impatient(&hub)), "plain");
        assert!(hub.requests(&WEIGHT_DOWNLOADS) >= 2);
    }
}

#[test]
fn a_lasting_fault_is_named_and_leaves_a_cache_that_works_next_time() {
    let table = [(Fault::Cut, "body"), (Fault::Page(200), "checksum"), (Fault::Stall, "stalled")];
    for (fault, cause) in table {
        let hub = Hub::start("plain", &[fault; 3]);
        run(&mut impatient(&hub))
            .fails(1, &["model.safetensors", cause, "3 attempts", "run again"]);
        assert!(!hub.snapshot().join("model.safetensors").exists());
        assert_right(run(&mut hub.client(&GENERATE)), "plain");
    }
}

#[test]
fn a_broken_transfer_goes_on_where_it_stopped_in_this_run_or_the_next() {
    for cuts in [1, 6] {
        let hub = Hub::start("plain", &vec![Fault::CutInRange; cuts]);
        assert_right(run(&mut hub.client(&GENERATE)), "plain");
        assert_eq!(
            [hub.requests(&WEIGHT_DOWNLOADS), hub.requests(&["GET", " from "])],
            [cuts + 1, cuts]
        );
    }
    let hub = Hub::start("plain", &[Fault::Cut, Fault::Page(500), Fault::Page(500)]);
    run(&mut hub.client(&GENERATE)).fails(1, &["500", "run again"]);
    assert_right(run(&mut hub.client(&GENERATE)), "plain");
    assert_eq!(hub.requests(&["GET", " from "]), 3);
}

#[test]
fn the_storage_gets_the_range_but_not_the_token() {
    let hub = Hub::start("plain", &[Fault::Cut]);
    assert_right(
        run(hub.client(&GENERATE).args(["--model", "stored/tiny"]).env("HF_TOKEN", "hf_right")),
        "plain",
    );
    assert_eq!(hub.requests(&["/storage/", " from "]), 1);
}

#[test]
fn the_checksum_covers_what_was_resumed() {
    let hub = Hub::start("plain", &[Fault::Cut, Fault::WrongRange]);
    let first = run(&mut hub.client(&GENERATE));
    assert_mentions(&first.stderr, &["fails its checksum"]);
    assert_right(first, "plain");
}

#[test]
fn a_rate_limit_is_waited_out_as_the_hub_asks_unless_that_is_too_long() {
    let limits =
        ["Retry-After: 1", "RateLimit: \"resolvers\";r=0;t=2", "Retry-After: 0", "Retry-After: 0"];
    let (hub, start) = (Hub::start("plain", &limits.map(Fault::Limit)), std::time::Instant::now());
    let patient = run(&mut hub.client(&GENERATE));
    assert_mentions(&patient.stderr, &["waiting 2 s", "waiting 3 s"]);
    assert!(start.elapsed().as_secs() >= 7);
    assert_right(patient, "plain");
    let hub = Hub::start("plain", &[Fault::Limit("Retry-After: 86400")]);
    run(&mut hub.client(&GENERATE)).fails(1, &["run again in 86400 s"]);
}

#[test]
fn xet_is_tried_once_unless_it_is_disabled() {
    for (disabled, tries) in [("1", 0), ("0", 1)] {
        let hub = Hub::start("plain", &[]);
        let mut client = hub.client(&GENERATE);
        assert_right(
            run(client.args(["--model", "xet/tiny"]).env("HF_HUB_DISABLE_XET", disabled)),
            "plain",
        );
        assert_eq!(hub.requests(&["xet-read-token"]), tries);
    }
}

#[test]
fn a_server_that_never_answers_times_out() {
    let hub = Hub::start("plain", &[]);
    let mut client = hub.client(&["--download-only", "--model", "silent/tiny"]);
    run(client.env("HF_HUB_DOWNLOAD_TIMEOUT", "0.2")).fails(1, &["stalled for 0.2 s"]);
}

#[test]
fn a_process_killed_while_downloading_leaves_no_harm() {
    let hub = Hub::start("plain", &[Fault::Stall]);
    let mut first = hub.client(&GENERATE).spawn().unwrap();
    until(|| hub.requests(&WEIGHT_DOWNLOADS) == 1);
    first.kill().unwrap();
    first.wait().unwrap();
    assert_right(run(&mut hub.client(&GENERATE)), "plain");
}

#[test]
fn two_processes_share_one_download() {
    let hub = Hub::start("plain", &[Fault::Hold]);
    let first = hub.client(&GENERATE).spawn().unwrap();
    until(|| hub.requests(&WEIGHT_DOWNLOADS) == 1);
    let mut second = hub.client(&GENERATE).spawn().unwrap();
    let mut log = BufReader::new(second.stderr.take().unwrap()).lines();
    assert!(log.any(|line| line.unwrap().contains("waiting for another process")));
    hub.release();
    for child in [first, second] {
        assert_right(child.wait_with_output().unwrap().into(), "plain");
    }
    assert_eq!(hub.requests(&WEIGHT_DOWNLOADS), 1);
}

#[test]
fn processes_that_start_together_all_succeed() {
    let hub = Hub::start("plain", &[]);
    for child in [(); 4].map(|()| hub.client(&GENERATE).spawn().unwrap()) {
        assert_right(child.wait_with_output().unwrap().into(), "plain");
    }
    assert_eq!(hub.requests(&WEIGHT_DOWNLOADS), 1);
}

#[test]
fn a_cached_file_that_was_damaged_is_fetched_again() {
    let hub = Hub::start("plain", &[]);
    run(&mut hub.client(&["--download-only"])).ok();
    let weights = hub.snapshot().join("model.safetensors");
    let whole = fs::read(&weights).unwrap();

    fs::write(&weights, &whole[..1000]).unwrap();
    run(hub.client(&GENERATE).arg("--offline"))
        .fails(1, &["model.safetensors", "checksum", "online"]);
    assert_right(run(&mut hub.client(&GENERATE)), "plain");

    // A flipped bit still loads, so only hashing finds it.
    let mut flipped = whole.clone();
    *flipped.last_mut().unwrap() ^= 1;
    fs::write(&weights, flipped).unwrap();
    run(&mut hub.client(&["--download-only"])).ok();
    assert!(fs::read(&weights).unwrap() == whole);
}

#[test]
fn the_default_model_must_have_its_known_checksums() {
    let hub = Hub::start("plain", &[]);
    run(&mut hub.client(&["--download-only", "--model", "gpt2"])).fails(1, &["checksum"]);
    assert_eq!(hub.requests(&["/openai-community/gpt2/resolve/607a30d7"]), hub.requests(&[]));
}

#[test]
fn no_network_and_no_cache_says_what_to_do() {
    let hub = Hub::start("plain", &[]);
    run(hub.client(&GENERATE).arg("--offline")).fails(1, &["not in the cache", "--offline"]);
    run(hub.client(&GENERATE).env("HF_HUB_OFFLINE", "1")).fails(1, &["not in the cache"]);
    run(hub.client(&GENERATE).env("TRANSFORMERS_OFFLINE", "1"))
        .fails(1, &["not in the cache", "TRANSFORMERS_OFFLINE"]);
    assert_eq!(hub.requests(&[]), 0);

    let (_socket, endpoint) = closed_endpoint();
    run(hub.client(&GENERATE).env("HF_ENDPOINT", endpoint))
        .fails(1, &["refused", "check the network"]);

    // As in huggingface_hub, the current name outranks the older one.
    run(hub.client(&GENERATE).env("HF_HUB_OFFLINE", "0").env("TRANSFORMERS_OFFLINE", "1")).ok();
}

#[test]
fn a_gated_model_needs_a_token() {
    let hub = Hub::start("plain", &[]);
    let gated = || hub.client(&["--download-only", "--model", "gated/tiny"]);
    run(&mut gated()).fails(1, &["is gated: accept its licence", "/gated/tiny,", "HF_TOKEN"]);
    run(gated().env("HF_TOKEN", "hf_right")).ok();
    run(gated().env("HUGGING_FACE_HUB_TOKEN", "hf_right\n").env("HF_TOKEN", "")).ok();
    run(gated().env("HUGGING_FACE_HUB_TOKEN", "hf_right").env("HF_TOKEN", "hf_wrong"))
        .fails(1, &["gated"]);
    fs::write(hub.home.path().join("token"), "hf_right\n").unwrap();
    run(gated().env("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")).fails(1, &["gated"]);
    run(&mut gated()).ok();
}

#[test]
fn bad_settings_are_named() {
    let hub = Hub::start("plain", &[]);
    for name in ["HF_ENDPOINT", "HF_HUB_OFFLINE", "HF_HUB_DOWNLOAD_TIMEOUT", "HF_TOKEN"] {
        run(hub.client(&GENERATE).env(name, "not right")).fails(2, &[name, "unset"]);
    }
    run(hub.client(&GENERATE).args(["--revision", "../up"])).fails(2, &["branch, tag or commit"]);

    let file = hub.home.path().join("file");
    fs::write(&file, "").unwrap();
    run(hub.client(&GENERATE).env("HF_HOME", file))
        .fails(1, &["cannot write to the cache", "HF_HOME"]);
}

#[test]
fn a_branch_moves_only_on_request_and_a_failed_run_does_not_pin_it() {
    let hub = Hub::start("plain", &[]);
    let incomplete = tiny_copy("plain");
    fs::remove_file(incomplete.path().join("tokenizer.json")).unwrap();
    hub.push(incomplete.path());
    run(&mut hub.client(&GENERATE)).fails(1, &["no tokenizer.json"]);
    hub.push(tiny("plain"));
    assert_right(run(&mut hub.client(&GENERATE)), "plain");
    assert!(hub.snapshot().join("model.safetensors").exists());

    hub.push(tiny("f16"));
    assert_right(run(&mut hub.client(&GENERATE)), "plain");
    let folder = run(&mut hub.client(&["--download-only"])).ok();
    assert_ne!(folder.trim(), hub.snapshot().to_str().unwrap());
    assert_right(run(hub.client(&GENERATE).arg("--offline")), "f16");
}

#[test]
fn an_optional_file_is_fetched_if_missing_and_asked_for_once_if_absent() {
    let hub = Hub::start("plain", &[]);
    run(&mut hub.client(&GENERATE)).ok();
    let file = hub.snapshot().join("generation_config.json");
    fs::remove_file(&file).unwrap();
    run(&mut hub.client(&GENERATE)).ok();
    assert!(file.exists());

    let hub = Hub::start("plain", &[]);
    hub.set_style(Style::NoListing);
    let without = tiny_copy("plain");
    fs::remove_file(without.path().join("generation_config.json")).unwrap();
    hub.push(without.path());
    (0..2).for_each(|_| assert_right(run(&mut hub.client(&GENERATE)), "plain"));
    assert_eq!(hub.requests(&["generation_config.json"]), 1);
}

#[test]
fn an_empty_or_tilde_cache_path_means_the_home_folder() {
    for (value, below) in [("", ".cache/huggingface/hub"), ("~/hf", "hf/hub")] {
        let hub = Hub::start("plain", &[]);
        let mut client = hub.client(&["--download-only"]);
        let folder = run(client.env("HF_HOME", value).env("HOME", hub.home.path())).ok();
        assert!(folder.starts_with(hub.home.path().join(below).to_str().unwrap()), "{folder}");
    }
}

#[test]
fn an_encoders_files_are_all_verified_and_none_may_go_missing() {
    let hub = Hub::start("bert", &[]);
    let embed = |flags: &[&str]| run(hub.client(&["--embed", "--prompt", "The cat"]).args(flags));
    let (vector, requests) = (embed(&[]).ok(), hub.requests(&[]));
    assert_eq!((embed(&[]).ok(), hub.requests(&[])), (vector.clone(), requests));

    fs::write(hub.snapshot().join("1_Pooling/config.json"), r#"{"pooling_mode": "cls"}"#).unwrap();
    run(&mut hub.client(&["--download-only"])).ok();
    assert_eq!(embed(&["--offline"]).ok(), vector);
    for name in ["tokenizer_config.json", "modules.json"] {
        fs::remove_file(hub.snapshot().join(name)).unwrap();
        embed(&["--offline"]).fails(1, &[name, "not in the cache"]);
        assert_eq!(embed(&[]).ok(), vector);
    }
}

#[test]
fn an_adapter_on_the_hub_brings_its_base_may_be_pinned_and_then_needs_no_network() {
    let hub = Hub::start("lora/gpt2", &[]);
    let generate = |flags: &[&str]| run(hub.client(&["--prompt", "Once"]).args(flags)).ok();
    let (text, requests) = (generate(&[]), hub.requests(&[]));
    assert_eq!(text, generate(&["--model", &tiny("lora/gpt2")]));
    assert_eq!([generate(&[]), generate(&["--offline"])], [&*text; 2]);
    assert_eq!(hub.requests(&[]), requests);
    assert_eq!(generate(&["--model", &tiny("plain"), "--lora", "x=test/other@v2"]), text);
    assert!(hub.requests(&["/test/other/resolve/v2/adapter_config.json"]) > 0);
}
