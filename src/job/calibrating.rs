//! `--calibrate`: writes a questions file with the corrections that help.

use std::path::Path;
use std::{fs, io};

use serde_json::Value;
use vllm_inferencer::{Calibration, InferenceError, Question, Result};

use super::fitting::{Example, FOLDS, Trial, fit};
use super::reading::has_extension;
use crate::cli::questions::Questions;
use crate::cli::terminal::{percent, say};

/// For each question. More rows would cost time and memory, and hardly move a bias.
pub const MOST_EXAMPLES: usize = 20_000;

/// Refuses to replace any file but an unedited calibration of the same questions, which it returns.
pub fn check_target(path: &Path, questions: &Questions) -> Result<Option<Questions>> {
    let refuse = |problem: &str| {
        let message = format!("{} {problem}: name another file for --calibrate", path.display());
        InferenceError::invalid("calibrate", message)
    };
    let Ok(own) = path.canonicalize() else {
        let has_folder = path.parent().is_some_and(|folder| folder == "" || folder.is_dir());
        return has_folder
            .then_some(None)
            .ok_or_else(|| refuse("is in a folder that does not exist"));
    };
    if questions.path.canonicalize().is_ok_and(|read| read == own) {
        return Err(refuse("is the --questions file"));
    }
    let bare = |own: &Questions| {
        let mut all = own.all.clone();
        all.iter_mut().for_each(|question| question.calibration = None);
        all
    };
    let is_ours = |old: &Questions| {
        bare(old) == bare(questions) && spell(path, &old.json).ok() == fs::read_to_string(path).ok()
    };
    let old = own.is_file().then(|| Questions::read(path).ok()).flatten().filter(is_ours);
    old.map(Some).ok_or_else(|| {
        refuse("exists, and does not hold these questions as --calibrate wrote them")
    })
}

/// `examples` has the rows of each question that has a truth column. `fingerprint` is the Model's.
pub fn write<'a>(
    path: &Path,
    questions: &Questions,
    examples: impl Iterator<Item = Option<&'a [Example]>>,
    fingerprint: &str,
) -> Result<()> {
    let (mut json, old) = (questions.json.clone(), check_target(path, questions)?);
    for (question @ Question { name, .. }, examples) in questions.all.iter().zip(examples) {
        let calibration = match examples {
            Some(examples) => correction(question, examples).map(|fitted| {
                question.calibration_json(&after(
                    question.calibration.as_ref(),
                    fitted,
                    fingerprint,
                ))
            }),
            // An earlier run may have had truths for this question.
            None => old.as_ref().and_then(|old| old.json[name].get("calibration").cloned()),
        };
        if let Some(calibration) = calibration {
            json[name]["calibration"] = calibration;
        }
    }
    spell(path, &json).and_then(|text| fs::write(path, text)).map_err(|error| {
        InferenceError::IoError(format!("cannot write {} ({error})", path.display()))
    })?;
    let advice = match json == questions.json {
        true => ", with no new correction",
        false => ": give it to --questions, with a new --output",
    };
    say(format_args!("wrote {}{advice}", path.display()));
    Ok(())
}

/// Says how a correction does on held-out rows, and returns the correction if it helps.
fn correction(Question { name, .. }: &Question, examples: &[Example]) -> Option<Calibration> {
    let (name, rows) = (name.escape_debug(), examples.len());
    if rows < FOLDS {
        say(format_args!("{name}: not calibrated, since fewer than {FOLDS} rows have a truth"));
        return None;
    }
    let trial = Trial::of(examples);
    say(format_args!(
        "{name}: cross-validated accuracy on {rows} rows is {} before and {} after calibration, {}",
        percent(trial.right_before, rows),
        percent(trial.right_after(), rows),
        if trial.helps() { "which is kept" } else { "which is dropped: it gives no clear gain" }
    ));
    trial.helps().then(|| fit(&Vec::from_iter(examples)))
}

/// One calibration that does what the `earlier` one and then the `fitted` one do.
fn after(earlier: Option<&Calibration>, mut fitted: Calibration, fingerprint: &str) -> Calibration {
    if let Some(earlier) = earlier {
        let mut biases = earlier.biases.clone();
        fitted.apply(&mut biases);
        (fitted.biases, fitted.temperature) = (biases, fitted.temperature * earlier.temperature);
    }
    let short = |number: f64| format!("{number:.5e}").parse().unwrap_or(number);
    let mean = fitted.biases.iter().sum::<f64>() / fitted.biases.len() as f64;
    Calibration {
        temperature: short(fitted.temperature).clamp(1e-6, 1e6),
        biases: fitted.biases.iter().map(|bias| short(bias - mean)).collect(),
        fingerprint: Some(fingerprint.into()),
    }
}

/// The text of a questions file at this `path`.
fn spell(path: &Path, json: &Value) -> io::Result<String> {
    match has_extension(path, &["yaml", "yml"]) {
        true => yaml_serde::to_string(json).map_err(io::Error::other),
        false => Ok(format!("{json:#}\n")),
    }
}
