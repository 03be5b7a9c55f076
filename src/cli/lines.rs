//! `--input` with a Generation for each line.

use std::path::Path;

use futures::{FutureExt, TryFutureExt};
use vllm_inferencer::{ModelKind, Response, Result};

use super::args::{Args, Format};
use super::batch;
use super::input::TextFile;
use crate::api::generate::GenerateBody;
use crate::api::json;

pub fn run(args: &Args, path: &Path) -> Result<()> {
    let (file, mut setup) = (TextFile::open(path)?, args.models.one(ModelKind::Generator)?);
    let defaults = args.request("-")?;
    defaults.check_without_model(&setup.options)?;
    let ahead = batch::read_ahead(&mut setup.options);
    let model = setup.loader.load()?;
    let (description, base) = (model.to_string(), setup.start_engine(model)?);
    let usual = args.models.default_engine(&base)?;

    batch::run(args, (file, path), (&description, ahead), move |format, text| {
        let (engine, request) = match format {
            Format::Text => (usual.clone(), defaults.clone().prompt(text)),
            Format::Jsonl => {
                let body: GenerateBody = json::read(text.as_bytes())?;
                let engine = match &body.model {
                    None => usual.clone(),
                    Some(name) => setup
                        .adapter_named(name)?
                        .map_or(Ok(base.clone()), |name| base.with_adapter(name))?,
                };
                (engine, body.into_request(defaults.clone())?)
            }
        };
        let counted = |answer: Response| (answer.tokens_generated, answer);
        Ok(engine.submit(request)?.response().map_ok(counted).boxed())
    })
}
