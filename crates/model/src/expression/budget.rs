//! Bounds the work of one evaluation. The evaluator has no budget of its own, so the values that loops
//! handle pass through a function that charges for their size.

use std::cell::Cell;

use cel::{
    Context, ExecutionError, FunctionContext, IdedExpr, Value,
    common::{
        ast::{Expr, operators},
        types::{CelBytes, CelList, CelMap, CelString},
        value::{CowVal, Val},
    },
};

use super::{children, is_accumulator, names::is_namespace, wrap};

/// A step is one value or `BYTES_PER_STEP` bytes of text. The budget can map the longest list in a row.
const STEPS: u64 = 2_000_000;
const BYTES_PER_STEP: usize = 16;
/// A regular expression costs extra, because it is compiled at each use.
const STEPS_PER_PATTERN: u64 = 50;
const EXHAUSTED: &str = "the expression takes too much work for this record (over 2,000,000 steps)";

thread_local! {
    static LEFT: Cell<u64> = const { Cell::new(0) };
}

/// Evaluates with a fresh budget. Running out is an error even if the result did not need that part.
pub(super) fn within<T>(evaluate: impl FnOnce() -> T) -> Result<T, String> {
    LEFT.set(STEPS);
    let outcome = evaluate();
    if LEFT.get() == 0 { Err(EXHAUSTED.to_owned()) } else { Ok(outcome) }
}

fn spend(steps: impl FnOnce() -> u64) -> Result<(), ExecutionError> {
    if LEFT.get() > 0 {
        LEFT.set(LEFT.get().saturating_sub(steps()));
    }
    if LEFT.get() == 0 { Err(ExecutionError::function_error("budget", EXHAUSTED)) } else { Ok(()) }
}

/// Charges for the result of `+`, which can grow outside a loop too.
pub(super) fn charge_for(sum: Value) -> Result<Value, ExecutionError> {
    match &sum {
        Value::String(text) => spend(|| (text.len() / BYTES_PER_STEP) as u64)?,
        Value::List(items) => spend(|| items.len() as u64)?,
        _ => {}
    }
    Ok(sum)
}

fn size(value: &dyn Val) -> u64 {
    let list = || Some(value.downcast_ref::<CelList>()?.inner().iter().map(|item| size(&**item)).sum());
    let map = || {
        let entries = value.downcast_ref::<CelMap>()?.inner().iter();
        Some(entries.map(|(key, value)| size(key.inner()) + size(&**value)).sum())
    };
    let text = || Some((value.downcast_ref::<CelString>()?.inner().len() / BYTES_PER_STEP) as u64);
    let bytes = || Some((value.downcast_ref::<CelBytes>()?.inner().len() / BYTES_PER_STEP) as u64);
    1 + list().or_else(map).or_else(text).or_else(bytes).unwrap_or(0)
}

type Metered<'a, 'v> = Result<CowVal<'a, 'v>, ExecutionError>;
type Meter = Box<dyn for<'a, 'v> Fn(&mut FunctionContext<'a, 'v>) -> Metered<'a, 'v> + Send + Sync>;

fn charge<'a, 'v, const EXTRA: u64>(call: &mut FunctionContext<'a, 'v>) -> Metered<'a, 'v> {
    let value = call.args.pop().ok_or_else(|| ExecutionError::function_error("budget", "no value"))?;
    spend(|| EXTRA + size(value.as_ref())).map(|()| value)
}

pub(super) fn declare(library: &mut Context) {
    // This cannot fail, since no CEL function has such a name.
    let _ = library.add_function("@charge", Box::new(charge::<0>) as Meter);
    let _ = library.add_function("@pattern", Box::new(charge::<STEPS_PER_PATTERN>) as Meter);
}

/// Charges for each loop's range, and inside a loop for whatever a step reads through or copies.
pub(super) fn meter_loops(node: &mut IdedExpr, in_loop: bool) {
    if let Expr::Comprehension(each) = &mut node.expr {
        meter_loops(&mut each.iter_range, in_loop);
        wrap(&mut each.iter_range, "@charge");
        return meter_loops(&mut each.loop_step, true);
    }
    // The first `free` operands cost the same whatever their size, so they are not metered.
    let (free, meter) = match &node.expr {
        Expr::Call(call) if call.args.iter().any(is_accumulator) => (usize::MAX, ""),
        Expr::Call(call) => match call.func_name.as_str() {
            "size" | operators::CONDITIONAL | operators::LOGICAL_AND | operators::LOGICAL_OR => {
                (usize::MAX, "")
            }
            operators::INDEX => (1, "@charge"),
            "matches" => (0, "@pattern"),
            _ => (call.target.as_deref().is_some_and(is_namespace).into(), "@charge"),
        },
        Expr::Select(_) => (1, ""),
        _ => (0, "@charge"),
    };
    for (index, child) in children(&mut node.expr).into_iter().enumerate() {
        meter_loops(child, in_loop);
        let is_number = matches!(&child.expr, Expr::Literal(literal) if !matches!(literal, cel::common::ast::LiteralValue::String(_)));
        if in_loop && index >= free && !is_number {
            wrap(child, meter);
        }
    }
}
