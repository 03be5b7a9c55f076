//! The command line: one Generation printed as it grows, a job over a file, a chat, a vector, or the cache.

pub mod args;
pub mod chat;
pub mod decide;
pub mod encode;
pub mod form;
pub mod hints;
pub mod input;
pub mod interrupt;
pub mod job_flags;
pub mod labels;
mod models;
mod models_file;
mod printer;
pub mod questions;
pub mod terminal;

use clap_complete::Shell;
use vllm_inferencer::{ModelLoader, Result};

use self::args::Prompt;
pub use self::args::{Args, Mode, read_flags};
use self::printer::Printer;
use self::terminal::print;

pub fn download(args: &Args) -> Result<()> {
    args.models.all()?.iter().try_for_each(|setup| {
        print(format_args!("{}\n", setup.loader.download()?.components().as_path().display()))
    })
}

pub fn list_models() -> Result<()> {
    let with_summary = |id: String| Some((ModelLoader::new(&id).summary().ok()?, id));
    let models: Vec<_> = ModelLoader::cached()?.into_iter().filter_map(with_summary).collect();
    if models.is_empty() {
        terminal::say(
            "No Model is cached yet. --download-only fetches GPT-2, or the one that --model names.",
        );
    }
    models.iter().try_for_each(|(model, id)| {
        let (size, revision) =
            (indicatif::DecimalBytes(model.bytes), model.revision.as_deref().unwrap_or_default());
        print(format_args!("{id}\t{}\t{size}\t{revision}\n", model.kind))
    })
}

pub fn completions(shell: Shell, mut command: clap::Command) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, env!("CARGO_PKG_NAME"), &mut script);
    print(String::from_utf8_lossy(&script))
}

pub fn generate(args: &Args, prompt: Prompt) -> Result<()> {
    let prompt = prompt.read()?;
    let (request, opening) = match args.chat {
        true if !prompt.is_empty() => {
            (args.request(args.setting.chat().message("user", &prompt))?, "")
        }
        _ => (args.request(&prompt)?, prompt.as_str()),
    };
    let printer = Printer::start(args, &request)?;
    if !args.chat {
        hints::if_it_could_chat(&printer.engine, &prompt);
    }
    printer.answer(printer.engine.prepare(request, 1)?, opening, None).map(drop)
}
