/* An ATmega328P under simavr, with two 74HC595s on D2 to D5. chip.py builds it and is its only user.
 *
 *     harness BOOTLOADER.hex|- IMAGE.hex|-
 *
 * Simulated time passes only on request. Each line of input is one request:
 *
 *     baud BAUD    set the baud rate of the host, which by default equals that of the chip
 *     send HEX     queue bytes for the UART; they arrive back to back
 *     run CYCLES   run for that long
 *     settle       run until the chip is blocked waiting for input
 *     reset        pulse the reset pin
 *     hang 0|1     trap the program in a loop, with interrupts off or on
 *     flash        request a checksum of the flash memory
 *
 * and is answered by these, the last of which ends the answer:
 *
 *     rx CYCLE 0         the first bit of the queued bytes
 *     pins CYCLE MASK    a latch, or the outputs being switched on or off
 *     tx HEX             bytes from the UART
 *     flash CYCLE SUM
 *     done CYCLE BAUD
 */
#include <simavr/avr_extint.h>
#include <simavr/avr_uart.h>
#include <simavr/sim_avr.h>
#include <simavr/sim_hex.h>
#include <inttypes.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { CLOCK_HZ = 16000000, SPARE_WORD = 0x7800 - 2 /* Below any bootloader. */, QUEUE_SIZE = 1 << 16 };
enum { DDRD = 0x2A, PORTD = 0x2B, MCUSR = 0x54, WDTCSR = 0x60 };
enum { UCSR0A = 0xC0, UCSR0B = 0xC1, UBRR0L = 0xC4, UBRR0H = 0xC5 };
enum { EXTRF = 1 << 1, WDIE = 1 << 6, U2X0 = 1 << 1, RXEN0 = 1 << 4 };
enum { DATA = 1 << 2, CLOCK = 1 << 3, LATCH = 1 << 4, OUTPUTS_OFF = 1 << 5 };

/* More polls of the UART's status than fit in a byte's time at 57600 baud: the program is waiting for the host. */
enum { IDLE_POLLS = 2000 };

static avr_t *avr;
static avr_irq_t *uart;
static void (*reset_core)(avr_t *);
static bool was_reset;

static uint8_t queue[QUEUE_SIZE];
static uint16_t queue_head, queue_tail;
static bool mid_burst, mid_tx_line;
static avr_cycle_count_t last_byte_cycle;
static unsigned polls;

static unsigned host_cycles_per_bit;
static uint8_t wire_byte; /* The host's latest byte, and when its start bit began. */
static avr_cycle_count_t wire_cycle;

/* The chip's UART at another baud rate than the host's. `sample` counts from a start bit's edge, and is 0 when idle. */
static struct {
    unsigned sample, highs, bits;
    bool was_high;
} receiver;

/* The registers are undefined at power-up. These values reveal firmware that enables the outputs too early. */
static uint16_t shifted = 0x6B1D, stored = 0xD2A7, outputs;
static uint8_t wires = OUTPUTS_OFF;

static void end_tx_line(void)
{
    if (mid_tx_line)
        putchar('\n');
    mid_tx_line = false;
}

static void report(const char *event, unsigned value)
{
    end_tx_line();
    printf("%s %" PRIu64 " %u\n", event, (uint64_t)avr->cycle, value);
}

static unsigned samples_per_bit(void) { return avr->data[UCSR0A] & U2X0 ? 8 : 16; }
static unsigned cycles_per_sample(void) { return (avr->data[UBRR0H] << 8 | avr->data[UBRR0L]) + 1; }
static unsigned cycles_per_bit(void) { return samples_per_bit() * cycles_per_sample(); }

/* simavr counts 11 bits to a byte. */
static unsigned cycles_per_byte(void) { return 11 * cycles_per_bit(); }

static void record_byte(void)
{
    last_byte_cycle = avr->cycle;
    polls = 0;
}

/* Puts the next queued byte on the wire, if there is one. */
static bool start_byte(avr_cycle_count_t when)
{
    bool waiting = queue_head != queue_tail;
    if (waiting) {
        if (!mid_burst)
            report("rx", 0);
        wire_byte = queue[queue_tail++];
        wire_cycle = when;
        record_byte();
    }
    return mid_burst = waiting;
}

static bool wire_is_high(avr_cycle_count_t when)
{
    avr_cycle_count_t end = wire_cycle + 10 * host_cycles_per_bit;
    if (!mid_burst || when >= end)
        if (!start_byte(mid_burst && when < end + host_cycles_per_bit ? end : when))
            return true;
    return (1 << 9 | wire_byte << 1) >> (when - wire_cycle) / host_cycles_per_bit & 1;
}

/* The data sheet's clock and data recovery: a falling edge, then a vote of the three middle samples of each bit. */
static void receive_sample(bool high)
{
    bool edge = receiver.was_high && !high;
    receiver.was_high = high;
    if (!(avr->data[UCSR0B] & RXEN0) || !(receiver.sample || edge)) {
        receiver.sample = receiver.highs = receiver.bits = 0;
        return;
    }
    unsigned bit = receiver.sample / samples_per_bit();
    int vote = receiver.sample++ % samples_per_bit() - (samples_per_bit() / 2 - 1);
    if (vote >= 0 && vote <= 2)
        receiver.highs += high;
    if (vote != 2)
        return;
    receiver.bits |= (receiver.highs >= 2) << bit;
    receiver.highs = 0;
    if (bit == 9)
        avr_raise_irq(uart + UART_IRQ_INPUT, (receiver.bits >> 1 & 0xFF) | (receiver.bits >> 9 ? 0 : UART_INPUT_FE));
    if (bit == 9 || receiver.bits & 1)
        receiver.sample = receiver.bits = 0;
}

/* simavr's UART takes whole bytes. They come at line rate, since its deep FIFO would hide a slow firmware. */
static avr_cycle_count_t feed_uart(avr_t *core, avr_cycle_count_t when, void *unused)
{
    if (host_cycles_per_bit && host_cycles_per_bit != cycles_per_bit()) {
        receive_sample(wire_is_high(when));
        return when + cycles_per_sample();
    }
    if (start_byte(when))
        avr_raise_irq(uart + UART_IRQ_INPUT, wire_byte);
    return when + cycles_per_byte();
}

static void on_uart_output(avr_irq_t *irq, uint32_t byte, void *unused)
{
    printf("%s%02x", mid_tx_line ? "" : "tx ", byte & 0xFF);
    mid_tx_line = true;
    record_byte();
}

static void on_uart_poll(avr_irq_t *irq, uint32_t value, void *unused) { polls++; }

/* Resistors pull /OE high and the other wires low, and pull the outputs low while they are off. */
static void update_registers(void)
{
    uint8_t driven = avr->data[DDRD];
    uint8_t now = (avr->data[PORTD] & driven) | (OUTPUTS_OFF & ~driven);
    uint8_t rising = now & ~wires;
    wires = now;
    if (rising & LATCH)
        stored = shifted;
    if (rising & CLOCK)
        shifted = shifted << 1 | !!(now & DATA);
    uint16_t levels = now & OUTPUTS_OFF ? 0 : stored;
    if (rising & LATCH || levels != outputs)
        report("pins", outputs = levels);
}

static void on_reset(avr_t *core)
{
    if (reset_core)
        reset_core(core);
    was_reset = true;
}

/* A reset drops all cycle timers, and turns simavr's console echo and its real sleeps back on. */
static void attach(void)
{
    uint32_t no_flags = 0;
    avr_ioctl(avr, AVR_IOCTL_UART_SET_FLAGS('0'), &no_flags);
    /* D2 and D3 double as INT0 and INT1, which simavr would otherwise poll on every cycle while they are low. */
    avr_extint_set_strict_lvl_trig(avr, 0, false);
    avr_extint_set_strict_lvl_trig(avr, 1, false);
    avr_cycle_timer_register(avr, 1, feed_uart, NULL);
    record_byte();
    was_reset = false;
}

static bool is_idle(void)
{
    if (queue_head != queue_tail || avr->cycle < last_byte_cycle + 3 * cycles_per_byte())
        return false;
    return (avr->state == cpu_Sleeping && !avr_has_pending_interrupts(avr)) || polls > IDLE_POLLS;
}

static void run(avr_cycle_count_t cycles, bool until_idle)
{
    for (avr_cycle_count_t end = avr->cycle + cycles; avr->cycle < end && !(until_idle && is_idle());) {
        if (was_reset)
            attach();
        int state = avr_run(avr);
        if (state == cpu_Done || state == cpu_Crashed)
            exit(EXIT_FAILURE);
        update_registers();
    }
}

static void hang(bool interrupts_on)
{
    static const uint8_t jump_to_self[] = {0xFF, 0xCF};
    memcpy(avr->flash + SPARE_WORD, jump_to_self, sizeof jump_to_self);
    avr->pc = SPARE_WORD;
    avr->state = cpu_Running;
    avr->sreg[S_I] = interrupts_on;
    /* The real watchdog resets the chip when its interrupt goes unserved. simavr's does so only with that disabled. */
    if (!interrupts_on)
        avr->data[WDTCSR] &= ~WDIE;
}

static unsigned flash_checksum(void)
{
    unsigned sum = 0;
    for (unsigned i = 0; i <= avr->flashend; i++)
        sum = 31 * sum + avr->flash[i];
    return sum;
}

/* The address at which the file begins, or `otherwise` without a file. */
static avr_flashaddr_t load(const char *path, avr_flashaddr_t otherwise)
{
    ihex_chunk_p chunks;
    if (!strcmp(path, "-"))
        return otherwise;
    int count = read_ihex_chunks(path, &chunks);
    if (count <= 0)
        exit(EXIT_FAILURE);
    for (int i = 0; i < count; i++)
        avr_loadcode(avr, chunks[i].data, chunks[i].size, chunks[i].baseaddr);
    return chunks[0].baseaddr;
}

static void skip_sleep(avr_t *core, avr_cycle_count_t cycles) {}
static void skip_log(avr_t *core, const int level, const char *format, va_list values) {}

int main(int argc, char **argv)
{
    avr_global_logger_set(skip_log);
    if (argc != 3 || !(avr = avr_make_mcu_by_name("atmega328p")) || avr_init(avr))
        return EXIT_FAILURE;
    avr->frequency = CLOCK_HZ;
    avr->sleep = skip_sleep;
    reset_core = avr->reset;
    avr->reset = on_reset;
    avr->reset_pc = load(argv[1], 0);
    avr->pc = load(argv[2], avr->reset_pc); /* Start in the firmware, past the bootloader. */
    avr->codeend = avr->flashend;
    uart = avr_io_getirq(avr, AVR_IOCTL_UART_GETIRQ('0'), 0);
    avr_irq_register_notify(uart + UART_IRQ_OUTPUT, on_uart_output, NULL);
    avr_irq_register_notify(uart + UART_IRQ_OUT_XON, on_uart_poll, NULL);
    attach();

    char *request = NULL;
    size_t capacity = 0;
    while (getline(&request, &capacity, stdin) > 0) {
        uint64_t number;
        if (!strncmp(request, "send ", 5)) {
            for (const char *hex = request + 5; hex[0] != '\n'; hex += 2)
                queue[queue_head++] = strtoul((char[]){hex[0], hex[1], '\0'}, NULL, 16);
        } else if (sscanf(request, "run %" SCNu64, &number) == 1) {
            run(number, false);
        } else if (!strcmp(request, "settle\n")) {
            run(4 * CLOCK_HZ, true);
        } else if (!strcmp(request, "reset\n")) {
            avr_reset(avr);
            avr->data[MCUSR] |= EXTRF; /* Optiboot accepts commands only after an external reset. */
            update_registers();
        } else if (sscanf(request, "hang %" SCNu64, &number) == 1) {
            hang(number);
        } else if (sscanf(request, "baud %" SCNu64, &number) == 1) {
            host_cycles_per_bit = CLOCK_HZ / number;
        } else if (!strcmp(request, "flash\n")) {
            report("flash", flash_checksum());
        } else {
            return EXIT_FAILURE;
        }
        report("done", CLOCK_HZ / cycles_per_bit());
        fflush(stdout);
    }
    return EXIT_SUCCESS;
}
