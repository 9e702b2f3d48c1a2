"""Modbus units behind one port or on one serial line, whose tables the caller fills."""

from collections.abc import Iterable
from typing import Literal, NamedTuple, get_args

from pymodbus import FramerType
from pymodbus.constants import ExcCodes
from pymodbus.exceptions import NoSuchIdException
from pymodbus.pdu import ModbusPDU
from pymodbus.server import ModbusSerialServer, ModbusTcpServer
from pymodbus.simulator.simcore import SimCore

from background import Background
from children import free_ports
from serial_cable import SerialCable
from service import Service

Transport = Literal["tcp", "rtu-over-tcp", "rtu"]
Table = Literal["coil", "discrete", "holding", "input"]

# The function codes from 1 to 4 read these.
_TABLES: dict[int, Table] = dict(enumerate(get_args(Table), start=1))


class Request(NamedTuple):
    unit: int
    function: int
    address: int
    quantity: int


class _Store(SimCore):
    """The stores of pymodbus have a fixed layout, and this one can gain addresses as it serves."""

    def __init__(self, silent: set[int], is_gateway: bool) -> None:
        super().__init__([])
        self.units: dict[int, dict[tuple[Table, int], int]] = {}
        self._silent, self._is_gateway = silent, is_gateway

    async def async_getValues(
        self, device_id: int, func_code: int, address: int, count: int = 1
    ) -> list[int] | list[bool] | ExcCodes:
        cells = self.units.get(device_id)
        if device_id in self._silent or (cells is None and not self._is_gateway):
            raise NoSuchIdException(f"unit {device_id} does not answer")
        if cells is None:
            return ExcCodes.GATEWAY_NO_RESPONSE
        if (table := _TABLES.get(func_code)) is None:
            return ExcCodes.ILLEGAL_FUNCTION
        try:
            values = [cells[table, own] for own in range(address, address + count)]
        except KeyError:
            return ExcCodes.ILLEGAL_ADDRESS
        return [bool(own) for own in values] if table in ("coil", "discrete") else values

    async def async_setValues(
        self, device_id: int, func_code: int, address: int, values: list[int] | list[bool]
    ) -> ExcCodes | None:
        return ExcCodes.ILLEGAL_FUNCTION


class Modbus(Service):
    """Clients can only read. Units in the set `silent`, which may be changed, never answer.

    A unit exists once it has a value. For any other, Modbus TCP answers as a gateway does, and
    RTU is silent.
    """

    def __init__(
        self, transport: Transport = "tcp", port: int | None = None, silent: Iterable[int] = ()
    ) -> None:
        self.port = port or free_ports(1)[0]
        self.address = f"127.0.0.1:{self.port}"
        self.silent = set(silent)
        self.requests: list[Request] = []
        self._framer = FramerType.SOCKET if transport == "tcp" else FramerType.RTU
        self._store = _Store(self.silent, is_gateway=transport == "tcp")
        self._background = Background()
        self._cable = self._background.run(_lay_cable()) if transport == "rtu" else None
        self._server: ModbusSerialServer | ModbusTcpServer | None = None

    @property
    def device(self) -> str:
        """The serial port for a client. It stays while the server is stopped."""
        if not self._cable:
            raise ValueError("only the transport `rtu` has a device")
        return self._cable.ends[0]

    def set(self, unit: int, table: Table, address: int, values: Iterable[int]) -> None:
        """The address is the one on the wire, from 0. No read sees only some of the values."""
        cells = {(table, own): int(value) for own, value in enumerate(values, start=address)}
        if table not in _TABLES.values() or not all(0 <= own <= 0xFFFF for own in cells.values()):
            raise ValueError(f"a table is one of {get_args(Table)}, with values from 0 to 65535")
        self._store.units[unit] = self._store.units.get(unit, {}) | cells

    def start(self) -> None:
        self._server = self._server or self._background.run(self._serve())

    def stop(self) -> None:
        if self._server:
            self._background.run(self._server.shutdown())  # type: ignore[no-untyped-call]
            self._server = None

    def close(self) -> None:
        self.stop()
        if self._cable:
            self._background.run(self._cable.close())
            self._cable = None
        self._background.close()

    async def _serve(self) -> ModbusSerialServer | ModbusTcpServer:
        server: ModbusSerialServer | ModbusTcpServer
        if self._cable:
            server = ModbusSerialServer([], port=self._cable.ends[1])
        else:
            server = ModbusTcpServer([], framer=self._framer, address=("127.0.0.1", self.port))
        server.context, server.trace_pdu = self._store, self._note
        server.ignore_missing_devices = True
        await server.serve_forever(background=True)
        return server

    def _note(self, is_sent: bool, pdu: ModbusPDU) -> ModbusPDU:
        if not is_sent:
            self.requests.append(Request(pdu.dev_id, pdu.function_code, pdu.address, pdu.count))
        return pdu


async def _lay_cable() -> SerialCable:
    return SerialCable()
