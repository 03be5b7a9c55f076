//! The command line: one Generation printed as it grows, a file of them, a chat, vectors, or a download.

mod args;
mod batch;
pub mod chat;
pub mod embed;
mod form;
mod input;
pub mod lines;
mod models;
mod models_file;
mod speaker;
mod terminal;

use vllm_inferencer::Result;

use self::args::Prompt;
pub use self::args::{Args, Mode, read_flags};
use self::speaker::Speaker;
use self::terminal::print;
pub use self::terminal::say_error;

pub fn download(args: &Args) -> Result<()> {
    args.models.all()?.iter().try_for_each(|setup| {
        print(format_args!("{}\n", setup.loader.download()?.components().as_path().display()))
    })
}

pub fn generate(args: &Args, prompt: Prompt) -> Result<()> {
    let prompt = prompt.read()?;
    let (request, opening) = match args.chat {
        true if !prompt.is_empty() => {
            (args.request(args.setting.chat().message("user", &prompt))?, "")
        }
        _ => (args.request(&prompt)?, prompt.as_str()),
    };
    Speaker::start(args, &request)?.answer(request, opening).map(drop)
}
