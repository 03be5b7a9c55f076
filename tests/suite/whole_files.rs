//! A Model runs with all of its files, whole, or not at all.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use serde_json::{Map, json};
use tempfile::TempDir;
use vllm_inferencer::{Chat, Device, Engine, EngineOptions, ModelLoader};

use crate::common::hub::{COMMIT, Hub, Style, closed_endpoint, tree};
use crate::common::server::Server;
use crate::common::{assert_mentions, binary, run, set, tiny, tiny_copy};

const EMBED: [&str; 3] = ["--embed", "--prompt", "The cat"];
const GENERATE: [&str; 2] = ["--prompt", "Once upon a time"];

/// What the command prints with the tiny checkpoint's own folder.
fn from_folder(variant: &str, args: &[&str]) -> String {
    run(binary(args).args(["--model", &tiny(variant)])).ok()
}

fn marker(hub: &Hub, name: &str) -> PathBuf {
    hub.repository().join(".no_exist").join(COMMIT).join(name)
}

/// Copies the tiny GPT-2's adapter into the `folder`.
fn add_adapter(folder: &Path) {
    for name in ["adapter_config.json", "adapter_model.safetensors"] {
        fs::copy(Path::new(&tiny("lora/gpt2")).join(name), folder.join(name)).unwrap();
    }
}

/// Changes one bit of the file's byte at `position`.
fn flip(path: &Path, position: impl FnOnce(&[u8]) -> usize) {
    let mut bytes = fs::read(path).unwrap();
    let position = position(&bytes);
    bytes[position] ^= 1;
    fs::write(path, bytes).unwrap();
}

/// Replaces the snapshot's links by their content, as a copy through an object store does.
fn flatten(hub: &Hub) {
    for link in fs::read_dir(hub.snapshot()).unwrap().map(|entry| entry.unwrap().path()) {
        let content = fs::read(&link).unwrap();
        fs::remove_file(&link).unwrap();
        fs::write(link, content).unwrap();
    }
}

#[test]
fn a_passing_404_never_makes_a_file_absent() {
    let expected = from_folder("bert", &EMBED);
    for style in [Style::Hub, Style::NoListing, Style::PlainNotFound] {
        let hub = Hub::start("bert", &[]);
        hub.set_style(style);
        for name in ["/modules.json", "/sentence_bert_config.json", "/tokenizer_config.json"] {
            hub.fail(name, 404, 1);
        }
        assert_eq!(run(&mut hub.client(&EMBED)).ok(), expected, "{style:?}");
        assert_eq!(run(hub.client(&EMBED).arg("--offline")).ok(), expected, "{style:?}");
    }
}

#[test]
fn a_lasting_404_is_an_error_that_is_not_remembered() {
    for style in [Style::Hub, Style::NoListing, Style::PlainNotFound] {
        let hub = Hub::start("bert", &[]);
        hub.set_style(style);
        hub.fail("/modules.json", 404, 3);
        run(&mut hub.client(&EMBED)).fails(1, &["modules.json", "404", "3 attempts"]);
        assert!(!marker(&hub, "modules.json").exists());
        assert_eq!(run(&mut hub.client(&EMBED)).ok(), from_folder("bert", &EMBED), "{style:?}");
    }
}

#[test]
fn either_kind_of_evidence_shows_that_a_file_is_absent() {
    for variant in ["bf16_sharded", "lora/gpt2"] {
        for style in [Style::NoListing, Style::PlainNotFound] {
            let hub = Hub::start(variant, &[]);
            hub.set_style(style);
            hub.fail("cursor=2", 502, 1);
            run(&mut hub.client(&["--download-only"])).ok();
            let offline = run(hub.client(&GENERATE).arg("--offline"));
            assert_eq!(offline.ok(), from_folder(variant, &GENERATE), "{style:?}");
        }
    }
    let hub = Hub::start("plain", &[]);
    run(hub.client(&GENERATE).args(["--revision", "no-such-revision"]))
        .fails(1, &["no such Model or revision"]);
    hub.set_style(Style::Neither);
    run(&mut hub.client(&GENERATE)).fails(1, &["404 with no reason", "HF_ENDPOINT"]);
}

#[test]
fn a_false_record_of_absence_is_corrected() {
    let expected = from_folder("bert", &EMBED);
    let cache_with_false_record = |style| {
        let hub = Hub::start("bert", &[]);
        hub.set_style(style);
        hub.fill_cache_as_released("bert");
        fs::remove_file(hub.snapshot().join("modules.json")).unwrap();
        fs::write(marker(&hub, "modules.json"), "").unwrap();
        hub
    };
    let hub = cache_with_false_record(Style::Hub);
    assert_eq!(run(&mut hub.client(&EMBED)).ok(), expected);
    assert!(!marker(&hub, "modules.json").exists());

    let hub = cache_with_false_record(Style::NoListing);
    run(&mut hub.client(&["--download-only"])).ok();
    assert_eq!(run(hub.client(&EMBED).arg("--offline")).ok(), expected);
}

#[test]
fn a_cache_that_lacks_a_file_is_an_error_offline_or_with_the_hub_failing() {
    let (_socket, no_hub) = closed_endpoint();
    for name in ["generation_config.json", "tokenizer_config.json", "chat_template.jinja"] {
        let hub = Hub::start("qwen3", &[]);
        hub.fill_cache_as_released("qwen3");
        fs::remove_file(hub.snapshot().join(name)).unwrap();
        for args in [&GENERATE[..], &["--download-only"]] {
            run(hub.client(args).arg("--offline")).fails(1, &[name, "not in the cache"]);
            hub.fail(name, 500, 3);
            run(&mut hub.client(args)).fails(1, &[name, "500"]);
        }
        run(hub.client(&GENERATE).env("HF_ENDPOINT", &no_hub)).fails(1, &[name, "refused"]);
        assert_eq!(run(&mut hub.client(&GENERATE)).ok(), from_folder("qwen3", &GENERATE));
    }
}

#[test]
fn a_failing_hub_does_not_turn_a_merged_model_into_an_adapter() {
    let merged = tiny_copy("plain");
    add_adapter(merged.path());
    let hub = Hub::start("plain", &[]);
    hub.push(merged.path());
    hub.set_style(Style::NoListing);
    hub.fail("/model.safetensors", 500, 1);
    assert_eq!(run(&mut hub.client(&GENERATE)).ok(), from_folder("plain", &GENERATE));
}

#[test]
fn small_files_are_checked_at_each_load() {
    let expected = from_folder("plain", &GENERATE);
    for name in ["config.json", "tokenizer.json", "generation_config.json"] {
        for has_links in [true, false] {
            let hub = Hub::start("plain", &[]);
            run(&mut hub.client(&["--download-only"])).ok();
            if !has_links {
                flatten(&hub);
            }
            let file = hub.snapshot().join(name);
            let whole = fs::read(&file).unwrap();
            // With another digit the file is still valid JSON.
            flip(&file, |bytes| bytes.iter().rposition(u8::is_ascii_digit).unwrap());
            let altered = fs::read(&file).unwrap();

            run(hub.client(&GENERATE).arg("--offline")).fails(1, &[name, "checksum", "online"]);
            let mended = run(&mut hub.client(&GENERATE));
            let (_, copy) = mended.stderr.split_once("is kept as ").unwrap();
            assert!(fs::read(copy.lines().next().unwrap()).unwrap() == altered);
            assert_eq!(mended.ok(), expected);
            assert!(fs::read(&file).unwrap() == whole);
        }
    }
}

#[test]
fn weights_are_checked_whenever_they_are_hashed_for_a_fingerprint() {
    for (variant, name) in [
        ("plain", "model.safetensors"),
        ("bf16_sharded", "model-00002-of-00002.safetensors"),
        ("bert", "model.safetensors"),
        ("lora/gpt2", "adapter_model.safetensors"),
    ] {
        let hub = Hub::start(variant, &[]);
        run(&mut hub.client(&["--download-only"])).ok();
        flip(&hub.snapshot().join(name), |bytes| bytes.len() - 4);
        let server = Server::spawn(&mut hub.client(&[]));
        let line = server.await_log("tiny");
        assert_mentions(&line, &[name, "fails its checksum", "--download-only"]);
        assert_eq!(server.wait().code, Some(1));
        run(&mut hub.client(&["--download-only"])).ok();
        Server::spawn(&mut hub.client(&["--offline"])).ready();
    }
}

#[test]
fn the_listing_that_hf_download_leaves_is_enough_offline() {
    let hub = Hub::start("xlm_reranker", &[]);
    hub.fill_cache_as_released("xlm_reranker");
    fs::remove_dir_all(hub.repository().join(".no_exist")).unwrap();
    let offline = || hub.client(&["--offline", "--download-only"]);
    run(&mut offline()).fails(1, &["modules.json", "not in the cache", "nor is there a record"]);

    let mut files = Map::new();
    for entry in tree(tiny("xlm_reranker").as_ref(), "") {
        let file = json!({"size": 1, "blob_id": entry["oid"], "lfs_sha256": entry["lfs"]["oid"]});
        files.insert(entry["path"].as_str().unwrap().into(), file);
    }
    let listing = hub.repository().join(format!("trees/{COMMIT}.json"));
    fs::create_dir(listing.parent().unwrap()).unwrap();
    fs::write(&listing, json!({"format_version": 1, "files": files}).to_string()).unwrap();
    let server = Server::spawn(&mut hub.client(&["--offline"])).ready();
    server.post("/v1/rerank", &json!({"query": "who", "documents": ["the cat"]})).ok();
    assert_eq!(hub.requests(&[]), 0);

    set(&listing, "format_version", json!(2));
    run(&mut offline()).fails(1, &["modules.json"]);
}

#[test]
fn the_caches_records_are_as_readable_as_its_files() {
    let hub = Hub::start("plain", &[]);
    run(&mut hub.client(&["--download-only"])).ok();
    let mode = |path: PathBuf| fs::metadata(path).unwrap().permissions().mode();
    for record in ["refs/main".into(), format!(".vllm_inferencer/trees/{COMMIT}.json")] {
        assert_eq!(mode(hub.repository().join(record)), mode(hub.snapshot().join("config.json")));
    }
}

/// The tiny Qwen3 with these files in `additional_chat_templates/`.
fn with_templates(templates: &[(&str, &str)]) -> TempDir {
    let folder = tiny_copy("qwen3");
    let inside = folder.path().join("additional_chat_templates");
    fs::create_dir(&inside).unwrap();
    for (name, text) in templates {
        fs::write(inside.join(name), text).unwrap();
    }
    folder
}

#[test]
fn named_template_files_are_chosen_as_in_transformers_and_leave_the_fingerprint() {
    let chat = Chat::new().message("user", "Hi");
    let tool = json!({"type": "function", "function": {"name": "add"}});
    let load = |folder: &Path| {
        let model = ModelLoader::new(folder.to_str().unwrap()).device(Device::Cpu).load().unwrap();
        let fingerprint = model.system_fingerprint().unwrap();
        let engine = Engine::start(model, EngineOptions::default()).unwrap();
        let render = |chat: &Chat| engine.tokenizer().render(chat).ok();
        (render(&chat), render(&chat.clone().tools([tool.clone()])), fingerprint)
    };
    let (plain, _, fingerprint) = load(tiny("qwen3").as_ref());
    let tool_use = ("tool_use.jinja", "Tools:\r\n{{ tools[0].function.name }}");
    let for_tools = Some(String::from("Tools:\nadd"));
    assert_eq!(
        load(with_templates(&[tool_use]).path()),
        (plain, for_tools.clone(), fingerprint.clone())
    );
    let both = with_templates(&[tool_use, ("default.jinja", "Said: {{ messages[0].content }}")]);
    assert_eq!(load(both.path()), (Some("Said: Hi".into()), for_tools, fingerprint));
}

#[test]
fn named_template_files_are_downloaded_into_new_and_released_caches() {
    let names = ["tool_use.jinja", "default.jinja"];
    let folder = with_templates(&names.map(|name| (name, "{{ messages[0].content }}")));
    for (style, is_released, args) in [
        (Style::Hub, false, &GENERATE[..]),
        (Style::NoListing, false, &GENERATE),
        (Style::Hub, true, &GENERATE),
        (Style::NoListing, true, &["--download-only"]),
    ] {
        let hub = Hub::start(folder.path().to_str().unwrap(), &[]);
        hub.set_style(style);
        if is_released {
            hub.fill_cache_as_released("qwen3");
        }
        run(&mut hub.client(args)).ok();
        let files = names.map(|name| hub.snapshot().join("additional_chat_templates").join(name));
        assert!(files.iter().all(|file| file.exists()), "{style:?}, {is_released}");
        if style == Style::Hub {
            fs::remove_file(&files[0]).unwrap();
            run(hub.client(&GENERATE).arg("--offline")).fails(1, &[names[0], "not in the cache"]);
        }
    }
}

#[test]
fn an_adapters_own_named_templates_are_downloaded_with_its_tokenizer() {
    let folder = with_templates(&[("default.jinja", "Said: {{ messages[0].content }}")]);
    fs::remove_file(folder.path().join("model.safetensors")).unwrap();
    add_adapter(folder.path());
    let hub = Hub::start(folder.path().to_str().unwrap(), &[]);
    hub.set_style(Style::NoListing);
    let answer = run(&mut hub.client(&["--chat", "--json", "--prompt", "Hi", "--max-tokens=1"]));
    assert_mentions(&answer.ok(), &["Said: Hi"]);
}

#[test]
fn a_folder_that_is_incomplete_or_ambiguous_is_refused() {
    let load =
        |args: &[&str], folder: &TempDir| run(binary(args).arg("--model").arg(folder.path()));

    let broken_link = tiny_copy("plain");
    let file = broken_link.path().join("generation_config.json");
    fs::remove_file(&file).unwrap();
    symlink("../../blobs/not-copied", file).unwrap();
    load(&GENERATE, &broken_link).fails(1, &["generation_config.json", "again"]);

    let no_modules = tiny_copy("bert");
    fs::remove_file(no_modules.path().join("modules.json")).unwrap();
    load(&EMBED, &no_modules).fails(1, &["1_Pooling but no modules.json"]);

    let two_saves = tiny_copy("bf16_sharded");
    let single = Path::new(&tiny("plain")).join("model.safetensors");
    fs::copy(single, two_saves.path().join("model.safetensors")).unwrap();
    load(&GENERATE, &two_saves).fails(1, &["two saves", "move the stale one"]);
    // Nobody can edit a Hub repository for this, so there the single file wins, as in transformers.
    let hub = Hub::start(two_saves.path().to_str().unwrap(), &[]);
    assert_eq!(run(&mut hub.client(&GENERATE)).ok(), from_folder("plain", &GENERATE));

    for (variant, key, args) in [
        ("plain", "n_layer", &GENERATE[..]),
        ("llama", "num_hidden_layers", &GENERATE),
        ("bert", "num_hidden_layers", &EMBED),
        ("xlm_reranker", "num_hidden_layers", &EMBED),
    ] {
        let folder = tiny_copy(variant);
        set(&folder.path().join("config.json"), key, json!(1));
        load(args, &folder).fails(1, &["more layers than the 1 in config.json"]);
    }
}

#[test]
fn gpt2_beside_a_folder_of_that_name_is_ambiguous() {
    let here = tempfile::tempdir().unwrap();
    symlink(tiny("plain"), here.path().join("gpt2")).unwrap();
    let named = |model| run(binary(&GENERATE).args(["--model", model]).current_dir(&here));
    named("gpt2").fails(2, &["./gpt2", "openai-community/gpt2"]);
    assert_eq!(named("./gpt2").ok(), from_folder("plain", &GENERATE));
}
