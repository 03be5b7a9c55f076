//! `--chat` without a Prompt: each line of stdin is a message, and each reply goes to stdout.

use std::io::{IsTerminal, stdin};

use vllm_inferencer::{InferenceError, Result};

use super::args::Args;
use super::input::TextFile;
use super::speaker::Speaker;
use super::terminal::{self, say};
use crate::api::flags::with_flags;

pub fn run(args: &Args) -> Result<()> {
    let greeting = args.setting.chat().message("user", "Hello");
    let request = args.request(greeting.clone())?;
    let speaker = Speaker::start(args, &request)?;
    // A Model that cannot chat should say so before anything is typed.
    if let Err(error @ InferenceError::InvalidInput { code: "no_chat_template", .. }) =
        speaker.engine.tokenizer().render(&greeting)
    {
        return Err(error);
    }

    let typing = stdin().is_terminal();
    if typing {
        say(format_args!(
            "Chatting with {}. /new starts again, and Ctrl-D ends.",
            speaker.description
        ));
        terminal::invite();
    }
    let (mut chat, mut lines) = (args.setting.chat(), TextFile::open("-".as_ref())?);
    while let Some(line) = lines.next_line()? {
        let turn = line.text.and_then(|text| match text.trim() {
            "" => Ok(chat.clone()),
            "/new" => Ok(args.setting.chat()),
            _ => {
                let asked = chat.clone().message("user", text);
                let reply = speaker.answer(request.clone().prompt(asked.clone()), "")?;
                Ok(asked.message("assistant", reply.completion))
            }
        });
        match turn {
            Ok(longer) => chat = longer,
            Err(error @ InferenceError::InvalidInput { .. }) if typing => {
                let error = with_flags(error);
                say(format_args!("error: {error}. That message was dropped; /new starts again."));
            }
            Err(error) => return Err(error),
        }
        if typing {
            terminal::invite();
        }
    }
    if typing {
        say("");
    }
    Ok(())
}
