//! The command line: one Generation printed as it grows, a file of them, a chat, or a download.

mod args;
pub mod batch;
pub mod chat;
mod form;
mod input;
mod speaker;
mod terminal;

use vllm_inferencer::Result;

use self::args::Prompt;
pub use self::args::{Args, Mode, read_flags};
use self::input::TextFile;
use self::speaker::Speaker;
use self::terminal::print;
pub use self::terminal::say_error;

pub fn download(args: &Args) -> Result<()> {
    let folder = args.loader().download()?;
    print(format_args!("{}\n", folder.components().as_path().display()))
}

pub fn generate(args: &Args, prompt: Prompt) -> Result<()> {
    let prompt = match prompt {
        Prompt::Text(text) => text.to_owned(),
        Prompt::File(path) => TextFile::open(path)?.into_prompt()?,
    };
    let (request, opening) = match args.chat {
        true if !prompt.is_empty() => {
            (args.request(args.setting.chat().message("user", &prompt))?, "")
        }
        _ => (args.request(&prompt)?, prompt.as_str()),
    };
    Speaker::start(args, &request)?.answer(request, opening).map(drop)
}
