//! The end of a labelling job: each label's count, and with `--truth` the accuracy and the confusions.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use vllm_inferencer::{InferenceError, ProblemType, Question, QuestionKind, Result};

use super::calibrating::{self, MOST_EXAMPLES};
use super::cells::{Cells, is_same};
use super::fitting::{Example, likeliest};
use super::layout::Layout;
use super::outcome::Recorded;
use super::row::as_text;
use crate::cli::args::Args;
use crate::cli::terminal::{count, percent, say};
use crate::service::registry::ServedModel;

/// With fewer rows, one label for all of them is no surprise.
const FEWEST_ROWS_TO_WARN: usize = 10;

const SHOWN_CONFUSIONS: usize = 5;

pub struct Review {
    args: &'static Args,
    /// One for each question, or one for the labels of `--choice` or a classifier. Empty for other jobs.
    subjects: Vec<Subject>,
    /// Of the Model that answers.
    fingerprint: String,
}

#[derive(Default)]
struct Subject {
    name: String,
    labels: Vec<String>,
    /// The ways to write a truth, in order of precedence, and the index of each one's label.
    spellings: (Vec<String>, Vec<usize>),
    counts: Vec<usize>,
    truth_column: Option<String>,
    /// Rows by their truth and their answer.
    pairs: BTreeMap<(usize, usize), usize>,
    /// How many truths are no label, and the first of them.
    strays: Option<(usize, String)>,
    examples: Vec<Example>,
}

impl Review {
    /// `columns` are the input's, where those are known before the rows run.
    pub fn new(
        args: &'static Args,
        model: &ServedModel,
        columns: Option<&[String]>,
    ) -> Result<Self> {
        let mut subjects = match (&args.questions, &args.form.choice) {
            (Some(questions), _) => questions.all.iter().map(Subject::of_question).collect(),
            (_, Some(labels)) => vec![Subject::new("answer", labels.clone())],
            _ if args.classify && model.encoder()?.problem_type() == ProblemType::SingleLabel => {
                vec![Subject::new("label", model.encoder()?.labels().into())]
            }
            _ => Vec::new(),
        };
        let refuse =
            |problem: String| InferenceError::invalid("truth", format!("--truth {problem}"));
        for (name, column) in &args.job.truth {
            let names = Vec::from_iter(subjects.iter().map(|subject| subject.name.clone()));
            let at = position(&names, name).ok_or_else(|| match names.is_empty() {
                true => refuse("needs --questions, --choice or a single-label classifier".into()),
                false => refuse(format!("names {name:?}, but the questions are {names:?}")),
            })?;
            if let Some(columns) = columns.filter(|columns| position(columns, column).is_none()) {
                let shown = &columns[..columns.len().min(50)];
                return Err(refuse(format!(
                    "names the column {column:?}, but there are only {shown:?}"
                )));
            }
            subjects[at].truth_column = Some(column.clone());
        }
        if let Some((path, questions)) = args.job.calibrate.as_ref().zip(args.questions.as_ref()) {
            calibrating::check_target(path, questions)?;
        }
        Ok(Self {
            args,
            subjects,
            fingerprint: model.loaded()?.provenance.system_fingerprint.clone(),
        })
    }

    pub fn has_labels(&self) -> bool {
        !self.subjects.is_empty()
    }

    /// The row's truth for each subject, which is empty where there is none.
    pub fn truths(&self, cells: &Cells) -> Vec<String> {
        let truth = |subject: &Subject| {
            Some(cells.find(subject.truth_column.as_ref()?)?.text().trim().into())
        };
        self.subjects.iter().map(|subject| truth(subject).unwrap_or_default()).collect()
    }

    /// Counts a row by its `record`, so that the rows of earlier runs count as this run's do.
    pub fn add(&mut self, layout: &Layout, record: &str, truths: &[String]) {
        let Some(first) = self.subjects.first_mut() else { return };
        let questions = self.args.questions.as_ref().map(|questions| &questions.all[..]);
        match layout.recorded(record, questions) {
            Some(Recorded::Text(text)) => {
                // Reasoning, or the apostrophe that guards a formula, may come before the label.
                let fitting =
                    (0..first.labels.len()).filter(|&at| text.ends_with(&first.labels[at]));
                if let Some(answer) = fitting.min_by_key(|&at| Reverse(first.labels[at].len())) {
                    first.add(answer, &truths[0]);
                }
            }
            Some(Recorded::Probabilities(each)) => {
                for ((subject, shares), truth) in self.subjects.iter_mut().zip(each).zip(truths) {
                    if let Some(truth) = subject.add(likeliest(&shares), truth)
                        && self.args.job.calibrate.is_some()
                        && subject.examples.len() < MOST_EXAMPLES
                    {
                        let scores =
                            shares.iter().map(|share| libm::log(share.max(1e-300))).collect();
                        subject.examples.push(Example { scores, truth });
                    }
                }
            }
            None => {}
        }
    }

    pub fn conclude(&self) -> Result<()> {
        self.subjects.iter().for_each(Subject::report);
        let Some((path, questions)) =
            self.args.job.calibrate.as_ref().zip(self.args.questions.as_ref())
        else {
            return Ok(());
        };
        let examples =
            self.subjects.iter().map(|own| own.truth_column.as_ref().map(|_| &own.examples[..]));
        calibrating::write(path, questions, examples, &self.fingerprint)
    }
}

/// The index of exactly this name, or else of this name in another letter case.
fn position(names: &[String], name: &str) -> Option<usize> {
    let exact = names.iter().position(|known| known == name);
    exact.or_else(|| names.iter().position(|known| is_same(known, name)))
}

impl Subject {
    fn new(name: &str, labels: Vec<String>) -> Self {
        let (counts, spellings) =
            (vec![0; labels.len()], labels.iter().cloned().zip(0..).collect());
        Self { name: name.into(), counts, spellings, labels, ..Self::default() }
    }

    fn of_question(Question { name, kind, options, .. }: &Question) -> Self {
        let mut subject =
            Self::new(name, options.iter().map(|(option, _)| option.clone()).collect());
        let descriptions = Vec::from_iter(options.iter().map(|(_, about)| as_text(about)));
        // On a scale that is described as 1 to 5, the truth 1 is level 0.
        if *kind == QuestionKind::Score && descriptions.iter().any(|own| own.parse::<f64>().is_ok())
        {
            subject.spellings = Default::default();
        }
        subject.spellings.extend(descriptions.into_iter().zip(0..));
        if *kind == QuestionKind::Noul {
            for pair in [["yes", "no"], ["y", "n"], ["1", "0"]] {
                subject.spellings.extend(pair.map(String::from).into_iter().zip(0..));
            }
        }
        subject
    }

    /// Returns the index of the `truth`'s label.
    fn add(&mut self, answer: usize, truth: &str) -> Option<usize> {
        self.counts[answer] += 1;
        if truth.is_empty() {
            return None;
        }
        // pandas writes 2 as 2.0 in a column that has gaps.
        let (texts, labels) = &self.spellings;
        let at = position(texts, truth).or_else(|| position(texts, truth.strip_suffix(".0")?));
        let label = at.map(|at| labels[at]);
        match label {
            Some(label) => *self.pairs.entry((label, answer)).or_default() += 1,
            None => self.strays.get_or_insert_with(|| (0, truth.chars().take(40).collect())).0 += 1,
        }
        label
    }

    fn report(&self) {
        let (name, rows) = (self.name.escape_debug(), self.counts.iter().sum::<usize>());
        let label = |at: usize| self.labels[at].escape_debug();
        let mut order = Vec::from_iter(0..self.labels.len());
        order.sort_by_key(|&at| Reverse(self.counts[at]));
        let Some(&top) = order.first().filter(|_| rows > 0) else { return };
        let counts =
            Vec::from_iter(order.iter().map(|&at| format!("{} {}", label(at), self.counts[at])));
        say(format_args!("{name}: {}", counts.join(", ")));
        if rows >= FEWEST_ROWS_TO_WARN && order.len() > 1 && 10 * self.counts[top] >= 9 * rows {
            say(format_args!(
                "  nearly all rows got \"{}\". Small Models often favour one label: check some rows with --truth",
                label(top)
            ));
        }
        let Some(column) = &self.truth_column else { return };
        if let Some((strays, first)) = &self.strays {
            say(format_args!(
                "  left out: {} whose truth is no label, such as {first:?}",
                count(*strays, "row")
            ));
        }
        let mut by_truth = vec![0; self.labels.len()];
        self.pairs.iter().for_each(|(&(truth, _), rows)| by_truth[truth] += rows);
        let judged: usize = by_truth.iter().sum();
        if judged == 0 {
            return say(format_args!("  no answered row has a label in the column {column:?}"));
        }
        let mut wrong =
            Vec::from_iter(self.pairs.iter().filter(|((truth, answer), _)| truth != answer));
        wrong.sort_by_key(|&(_, rows)| Reverse(rows));
        let right = judged - wrong.iter().map(|(_, rows)| **rows).sum::<usize>();
        let commonest = (0..by_truth.len()).min_by_key(|&at| Reverse(by_truth[at])).unwrap_or(0);
        say(format_args!(
            "  accuracy {} ({right} of {judged}); always guessing \"{}\" gets {}",
            percent(right, judged),
            label(commonest),
            percent(by_truth[commonest], judged)
        ));
        for &(&(truth, answer), rows) in wrong.iter().take(SHOWN_CONFUSIONS) {
            say(format_args!(
                "  \"{}\" was taken for \"{}\" in {}",
                label(truth),
                label(answer),
                count(*rows, "row")
            ));
        }
        if let others @ 1.. = wrong.iter().skip(SHOWN_CONFUSIONS).map(|(_, rows)| **rows).sum() {
            say(format_args!("  other confusions in {}", count(others, "row")));
        }
    }
}
