//! Arithmetic that treats `8` and `8.0` alike.
//!
//! CEL does not mix integers and doubles, and truncates when it divides integers. A sensor writes
//! its reading either way, so one expression would give different answers for the same number.

use cel::{
    Context, ExecutionError, IdedExpr, Value,
    common::ast::{Expr, LiteralValue, operators},
};

use super::{budget, children, is_accumulator, wrap};

type Outcome = Result<Value, ExecutionError>;
type Operation = fn(Value, Value) -> Outcome;

/// Each entry holds a CEL operator, the name of the function that replaces it, and that function.
const LOOSE: [(&str, &str, Operation); 5] = [
    (operators::ADD, "@add", |a, b| promote(a, b, |a, b| budget::charge_for((a + b)?))),
    (operators::SUBSTRACT, "@subtract", |a, b| promote(a, b, |a, b| a - b)),
    (operators::MULTIPLY, "@multiply", |a, b| promote(a, b, |a, b| a * b)),
    (operators::DIVIDE, "@divide", divide),
    (operators::MODULO, "@remainder", remainder),
];

/// These functions of `math` take only doubles.
const OF_DOUBLES: [&str; 7] = ["round", "floor", "ceil", "trunc", "isNaN", "isInf", "isFinite"];

fn as_float(value: &Value) -> Option<f64> {
    match value {
        Value::Int(number) => Some(*number as f64),
        Value::Float(number) => Some(*number),
        _ => None,
    }
}

fn promote(a: Value, b: Value, operation: Operation) -> Outcome {
    match (&a, &b, as_float(&a).zip(as_float(&b))) {
        (Value::Int(_), Value::Int(_), _) | (_, _, None) => operation(a, b),
        (_, _, Some((a, b))) => operation(a.into(), b.into()),
    }
}

fn divide(a: Value, b: Value) -> Outcome {
    match (&a, &b, as_float(&a).zip(as_float(&b))) {
        (_, _, Some((_, 0.0))) => Err(ExecutionError::DivisionByZero(a)),
        (Value::Int(x), Value::Int(y), _) if x.checked_rem(*y) == Some(0) => a / b,
        (_, _, Some((a, b))) => Ok((a / b).into()),
        _ => a / b,
    }
}

fn remainder(a: Value, b: Value) -> Outcome {
    match (&a, &b, as_float(&a).zip(as_float(&b))) {
        (_, _, Some((_, 0.0))) => Err(ExecutionError::RemainderByZero(a)),
        (Value::Int(_), Value::Int(_), _) | (_, _, None) => a % b,
        (_, _, Some((a, b))) => Ok((a % b).into()),
    }
}

pub(super) fn declare(library: &mut Context) {
    for (_, name, operation) in LOOSE {
        // This cannot fail, since no CEL function has such a name.
        let _ = library.add_function(name, move |a: Value, b: Value| operation(a, b));
    }
}

/// This says what is known about a value's type, whatever the record holds.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum StaticType {
    Nothing,
    Integer,
    /// The user has asked for an integer with `int()` or `uint()`, so dividing it truncates.
    Truncated,
}

/// Replaces CEL's arithmetic operators with the functions above.
pub(super) fn loosen(node: &mut IdedExpr) -> StaticType {
    let operands: Vec<StaticType> = children(&mut node.expr).into_iter().map(loosen).collect();
    let call = match &mut node.expr {
        Expr::Literal(LiteralValue::Int(_) | LiteralValue::UInt(_)) => return StaticType::Integer,
        Expr::Call(call) if !call.args.iter().any(is_accumulator) => call,
        _ => return StaticType::Nothing,
    };
    if OF_DOUBLES.contains(&call.func_name.as_str()) {
        call.args.iter_mut().for_each(|argument| wrap(argument, "double"));
    }
    super::growth::guard(call);
    let Some((operator, name, _)) = LOOSE.iter().find(|(operator, ..)| *operator == call.func_name) else {
        return match call.func_name.as_str() {
            "int" | "uint" => StaticType::Truncated,
            "size" => StaticType::Integer,
            operators::NEGATE | "abs" => operands.last().copied().unwrap_or(StaticType::Nothing),
            operators::CONDITIONAL => operands.iter().skip(1).copied().min().unwrap_or(StaticType::Nothing),
            _ => StaticType::Nothing,
        };
    };
    match operands.iter().max().filter(|_| !operands.contains(&StaticType::Nothing)) {
        Some(&known) if known == StaticType::Truncated || *operator != operators::DIVIDE => known,
        _ => {
            call.func_name = (*name).to_owned();
            StaticType::Nothing
        }
    }
}
